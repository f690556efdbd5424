"""What the parts of a run share: its options, its clock, its log and its results."""

import json
import subprocess
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import IO, Any, TypeVar

from tvm.support.popen_pool import kill_child_processes

from tvm_tile.tuning.workers import Failure, Worker

from . import report
from .goals import Row

R = TypeVar("R")
CHECKOUT = Path(__file__).parents[2]


@dataclass
class Session:
    out: Path
    log: IO[Any]
    results: dict[str, Any]
    simulate: bool = False
    jobs: int = 1
    only: Sequence[str] = ()
    patience: float = 90
    """The seconds after which one piece of work counts as hung."""
    deadline: float = float("inf")
    """When the present part must end, by `time.monotonic`."""
    on_stand_in: bool = False
    """Whether the driver is the tests' stand-in, from which nothing may be kept that passes for a card's."""

    @property
    def is_rehearsal(self) -> bool:
        return self.simulate or self.on_stand_in

    @property
    def device(self) -> str:
        """Where PyTorch makes the cases' inputs."""
        return "cpu" if self.is_rehearsal else "cuda"

    @property
    def seconds_left(self) -> float:
        return self.deadline - time.monotonic()

    def wants(self, title: str) -> bool:
        return not self.only or any(text in title for text in self.only)

    def rows(self, part: str, rows: Sequence[Row]) -> list[Row]:
        """Start a part's rows. Each says "not reached" until it is finished."""
        self.results[part] = [{**row, "status": report.NOT_REACHED} for row in rows]
        self.save()
        return list(self.results[part])

    def finish(self, row: Row, status: str = report.OK, **values: Any) -> None:
        row.update(values, status=status)
        print(f"{row['name']}: {status}", flush=True)
        self.save()

    def failure(self, error: object) -> str:
        """The status of work that ended badly, which is no failure if the part's time cut it short."""
        return report.NOT_REACHED if self.seconds_left <= 0 else f"{report.FAILED}: {error}"

    def save(self) -> None:
        self.results["goals"] = report.goals(self.results)
        texts = {
            "results.json": json.dumps(self.results, indent=1),
            "results.md": report.markdown(self.results),
        }
        for name, text in texts.items():
            partial = self.out / f".{name}"
            partial.write_text(text)
            partial.replace(self.out / name)

    @cached_property
    def workers(self) -> list[Worker]:
        return [Worker(self.log) for _ in range(self.jobs)]

    def call(self, worker: Worker, function: Callable[..., R], *args: Any) -> R:
        """After a failure the process is ended, since a fault leaves its GPU context broken."""
        if self.seconds_left <= 0:
            raise Failure("no time is left")
        try:
            return worker.call(min(self.seconds_left, self.patience), function, *args)
        except Failure:
            worker.stop()
            raise

    def command(self, arguments: Sequence[str], seconds: float) -> int | None:
        """Run a program in the checkout, and give its exit status. After `seconds` it is ended."""
        with subprocess.Popen(arguments, cwd=CHECKOUT, stdout=self.log, stderr=self.log) as process:
            try:
                return process.wait(seconds)
            except subprocess.TimeoutExpired:
                kill_child_processes(process.pid)
                process.kill()
                return None
