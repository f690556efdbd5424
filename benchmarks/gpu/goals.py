"""The speed goals. Each figure is the fastest named peer's time over ours, both from one run."""

from statistics import geometric_mean
from typing import Any, NamedTuple

OURS, OURS_ON_WMMA, COPY, STOCK = "tvm_tile", "tvm_tile wmma", "device copy", "stock TVM"
Row = dict[str, Any]


class Goal(NamedTuple):
    suite: str
    mean: float | None = None
    """The least geometric mean."""
    least: float | None = None
    """The least ratio of any one case."""
    ours: str = OURS
    peer: str | None = None
    """None stands for whichever is fastest in each case."""

    def rival(self, row: Row) -> str | None:
        peers = (name for name in row["seconds"] if not name.startswith(OURS) and self.peer in (None, name))
        return min(peers, key=row["seconds"].get, default=None)

    def ratio(self, row: Row) -> float | None:
        rival, seconds = self.rival(row), row["seconds"]
        return seconds[rival] / seconds[self.ours] if rival and self.ours in seconds else None

    def judge(self, rows: list[Row]) -> Row:
        """A goal is met only if every case of its suite has a ratio."""
        found = [self.ratio(row) for row in rows if row["suite"] == self.suite]
        ratios = [each for each in found if each is not None]
        mean, least = (geometric_mean(ratios), min(ratios)) if ratios else (None, None)
        if mean is None or least is None or len(ratios) < len(found):
            verdict = f"incomplete: {len(ratios)} of {len(found)} cases"
        else:
            verdict = "met" if mean >= (self.mean or 0) and least >= (self.least or 0) else "missed"
        return {"goal": self._asdict(), "mean": mean, "least": least, "verdict": verdict}


GOALS = [
    Goal("dense matmul", mean=1.05, least=0.9),
    Goal("dense attention", mean=1.05, least=0.9),
    Goal("attention backward", mean=1),
    Goal("irregular", mean=2),
    Goal("bandwidth", least=0.9, peer=COPY),
    Goal("stock matmul", mean=2, peer=STOCK),
    Goal("stock attention", mean=10, peer=STOCK),
    Goal("stock matmul", mean=1.3, ours=OURS_ON_WMMA, peer=STOCK),
    Goal("stock attention", mean=5, ours=OURS_ON_WMMA, peer=STOCK),
    Goal("call overhead", least=2, peer="Triton"),
]
