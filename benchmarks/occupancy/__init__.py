"""How well default plans fill an H100 on the shapes of open models. These are counts, not timings."""
