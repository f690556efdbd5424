"""Refuse a kernel that outgrows shared memory, and say where the bytes go and what would fit."""

from typing import Any, NamedTuple

from tvm_tile.engines import Arranged, Unsupported
from tvm_tile.engines.engine import Variant
from tvm_tile.engines.storage import Shared
from tvm_tile.toolchain.archs import limits


class _Use(NamedTuple):
    """A tile's part of shared memory."""

    tile: str
    slot_bytes: int
    slots: int

    def bytes_with(self, stages: int) -> int:
        return self.slot_bytes * min(self.slots, stages)

    def __str__(self) -> str:
        stages = f", {self.slots} stages of {self.slot_bytes}" if self.slots > 1 else ""
        return f"{self.slot_bytes * self.slots:8} {self.tile}{stages}"


def check_shared_memory(arranged: Arranged, variant: Variant, func: Any, target: Any) -> None:
    if not variant.shared_bytes:
        return
    available = limits(str(target.arch)).shared_per_block
    if variant.shared_bytes <= available:
        return
    uses = [_use(arranged, name, slots) for name, slots in variant.slots.items()]
    rest = variant.shared_bytes - sum(use.slot_bytes * use.slots for use in uses)
    kernel = f"kernel {arranged.kernel.options.name!r}"
    if func.attrs and "global_symbol" in func.attrs:
        kernel += f" of {func.attrs['global_symbol']}"
    lines = [
        f"{kernel} needs {variant.shared_bytes} bytes of shared memory on {arranged.engine.name}, "
        f"and {target.arch} has {available}:",
        *map(str, uses),
        f"{rest:8} barriers, padding and the warps' workspace",
        _advice(uses, available - rest),
    ]
    raise Unsupported("\n".join(lines))


def _use(arranged: Arranged, name: str, slots: int) -> _Use:
    tile, storage = arranged.kernel.tiles[name], arranged.arrangement.storage[name]
    assert isinstance(storage, Shared)
    label, _ = tile.buffer.name.rsplit("_", 1)  # A kernel numbers its tiles.
    return _Use(f"{label}: {tile.role} {tile.shape} of {tile.dtype}", storage.nbytes, slots)


def _advice(uses: list[_Use], room: int) -> str:
    """`room` is what the tiles may take between them."""
    if room <= 0:
        return "Use fewer warps or smaller tiles."
    most = max(use.slots for use in uses)

    def needed(stages: int) -> int:
        return sum(use.bytes_with(stages) for use in uses)

    smaller = f"tiles of at most {100 * room // needed(most)}% of these bytes"
    fitting = [stages for stages in range(1, most) if needed(stages) <= room]
    return f"It fits with stages={fitting[-1]}, or {smaller}." if fitting else f"It fits with {smaller}."
