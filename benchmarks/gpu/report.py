"""The results as Markdown."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from statistics import geometric_mean
from typing import Any

from .goals import GOALS, OURS, Goal, Row

OK, FAILED, NOT_REACHED, SKIPPED = "ok", "FAILED", "not reached", "skipped"
PARTS = ("agreement", "streams", "speed", "plans", "sanitizer", "tests", "tuning", "harness")
REHEARSAL = (
    "**A rehearsal: nothing here is speed.** There was no GPU. Every size was cut to a tiny one, "
    "the kernels ran in the simulator, and the peers ran on the CPU."
)
ON_STAND_IN = (
    "**A rehearsal on a stand-in for the CUDA driver: nothing here is a result from hardware.** "
    "Launches went through TVM's CUDA runtime to the simulator. No time, fixture or tuned table was kept."
)
PEERS = (
    "The peers are PyTorch (with its cuBLAS, cuDNN and FlashAttention-2), Triton kernels of ours, and TVM. "
    "FlashAttention-3, FlashInfer, Marlin and DeepGEMM were not run, and a ratio says nothing of them."
)


def goals(results: dict[str, Any]) -> list[Row]:
    """A rehearsal has no verdicts."""
    rows = [] if results["rehearsal"] else results.get("speed", [])
    return [goal.judge(rows) for goal in GOALS if any(row["suite"] == goal.suite for row in rows)]


def failures(results: dict[str, Any]) -> list[Row]:
    return [row for part in PARTS for row in results.get(part, []) if row["status"].startswith(FAILED)]


def markdown(results: dict[str, Any]) -> str:
    sections = [f"# tvm_tile on {results['machine']['device']}", *_caveats(results)]
    sections.append(_table(["Machine", ""], results["machine"].items()))
    if any(row["seconds"] or row["errors"] for row in results.get("speed", [])):
        sections += (_rehearsed if results["rehearsal"] else _speed)(results["speed"])
    timed = [row for row in results.get("plans", []) if row["status"] == OK]
    if timed and not results["rehearsal"]:
        sections += _plans(timed)
    if results.get("agreement"):
        rows = ([row["name"], row.get("difference"), row["status"]] for row in results["agreement"])
        header = ["Probe", "Largest difference, in last places of the largest value", "Status"]
        sections += ["## The simulator against the device", _table(header, rows)]
    if results.get("streams"):
        rows = ([row["name"], row["status"]] for row in results["streams"])
        sections += ["## Streams and graphs", _table(["Probe", "Status"], rows)]
    if results.get("tuning"):
        keys = "name", "speedup", "plan", "status"
        rows = ([row.get(key) for key in keys] for row in results["tuning"])
        sections += [
            "## Tuning",
            _table(["Case", "Default's time over the winner's", "Winner", "Status"], rows),
        ]
    return "\n\n".join([*sections, summary(results)]) + "\n"


def summary(results: dict[str, Any]) -> str:
    """What a reader needs first, and so what the command prints last."""
    counts = {
        part: Counter(row["status"].partition(":")[0] for row in results[part])
        for part in PARTS
        if part in results
    }
    statuses = OK, FAILED, NOT_REACHED, SKIPPED
    sections = ["## Summary", *_caveats(results)]
    if wrong := failures(results):
        sections.append(_table(["Failure", ""], ([row["name"], row["status"]] for row in wrong)))
    sections.append(_table(["Part", *statuses], ([p, *(c[s] for s in statuses)] for p, c in counts.items())))
    if results.get("goals"):
        header = ["Suite", "Ours", "Against", "Mean", "Goal", "Least", "Goal", "Verdict"]
        sections.append(_table(header, map(_goal, results["goals"])))
    return "\n\n".join(sections)


def _caveats(results: dict[str, Any]) -> list[str]:
    if results.get("stand-in"):
        return [ON_STAND_IN]
    if results["rehearsal"]:
        return [REHEARSAL]
    return [PEERS] if results.get("speed") else []


def _goal(verdict: Row) -> list[Any]:
    goal = Goal(**verdict["goal"])
    figures = verdict["mean"], goal.mean, verdict["least"], goal.least
    return [goal.suite, goal.ours, goal.peer or "the fastest peer", *figures, verdict["verdict"]]


def _speed(rows: list[Row]) -> Iterator[str]:
    for suite in dict.fromkeys(row["suite"] for row in rows):
        own = [row for row in rows if row["suite"] == suite]
        goal = next((each for each in GOALS if each.suite == suite), Goal(suite))
        names = list(dict.fromkeys([OURS, *(name for row in own for name in row["seconds"])]))
        yield f"## {suite.capitalize()}"
        yield f"Microseconds. The ratio is the time of {goal.peer or 'the fastest peer'} over ours."
        cells = (
            [_case(row), goal.ratio(row), _rate(row), *(_microseconds(row, name) for name in names)]
            for row in own
        )
        yield _table(["Case", "Ratio", "Our rate", *names], cells)
        notes = [f"- {_case(row)}, {name}: {text}" for row in own for name, text in row["errors"].items()]
        if notes:
            yield "Not timed:\n\n" + "\n".join(notes)


def _plans(rows: list[Row]) -> Iterator[str]:
    yield "## Default plans on random layers"
    yield "Each ratio is the other's time over the default plan's."
    ratios: dict[str, list[tuple[float, str]]] = {}
    for row in rows:
        kind = "int4" if row["sizes"]["bits"] else "bfloat16"
        default, fastest = row["plans"][0][1], min(seconds for _, seconds in row["plans"])
        ratios.setdefault(f"{kind}, the fastest plan", []).append((fastest / default, row["name"]))
        if row["cuBLAS"]:
            ratios.setdefault(f"{kind}, cuBLAS", []).append((row["cuBLAS"] / default, row["name"]))
    cells = (
        [against, len(found), geometric_mean(ratio for ratio, _ in found), *min(found)]
        for against, found in ratios.items()
    )
    yield _table(["Against", "Shapes", "Mean", "Least", "Its shape"], cells)


def _rehearsed(rows: list[Row]) -> Iterator[str]:
    yield "## Cases"
    cells = ([row["name"], ", ".join(row["seconds"]), ", ".join(row["errors"])] for row in rows)
    yield _table(["Case", "Checked", "Not run or wrong"], cells)


def _case(row: Row) -> str:
    return str(row["name"].removeprefix(f"{row['suite']}: "))


def _microseconds(row: Row, name: str) -> str | None:
    return f"{row['seconds'][name] * 1e6:.1f}" if name in row["seconds"] else None


def _rate(row: Row) -> str | None:
    seconds = row["seconds"].get(OURS)
    if seconds and row["suite"] == "bandwidth":
        return f"{row['moved'] / seconds / 1e9:.0f} GB/s"
    return f"{row['flops'] / seconds / 1e12:.0f} TFLOP/s" if seconds and row["flops"] else None


def _table(header: Sequence[str], rows: Iterable[Sequence[Any]]) -> str:
    def cell(value: Any) -> str:
        if value is None:
            return ""
        text = f"{value:.2f}" if isinstance(value, float) else str(value)
        return text.replace("|", r"\|")

    return "\n".join(f"| {' | '.join(map(cell, row))} |" for row in (header, ["---"] * len(header), *rows))
