"""The search: try the planner's own plans, then climb from the fastest through its neighbours."""

import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from math import inf
from pathlib import Path
from typing import Any, Self

import tvm

from tvm_tile.dlpack import CUDA
from tvm_tile.runtime import cache
from tvm_tile.runtime.call import targets
from tvm_tile.schedules import tuned
from tvm_tile.schedules.common.search import Search

from . import candidates, device
from .calls import OpenCall
from .results import Trial, Tuned
from .workers import Failure, Worker, in_parallel, summary

MARGIN = 0.02
"""A plan must beat the default by this much, since less may be noise."""
_FINALISTS = 3


def tune(
    op: Callable[..., Any],
    /,
    *args: Any,
    trials: int = 48,
    target: Any = None,
    remote: str | None = None,
    progress: bool = True,
    **kwargs: Any,
) -> Tuned:
    """Find the fastest plan for `op(*args, **kwargs)`, which later calls of its class then use.

    At most `trials` plans are tried. They run where the arrays are, or on this machine's `target`, or
    through the TVM RPC server at `remote`, "host:port" or "host:port/key". No array is written.
    """
    with Tuner(target=target, remote=remote, progress=progress) as tuner:
        return tuner.tune(partial(op, *args, **kwargs), trials=trials)


class Tuner:
    """Tunes several calls with the same processes, and compiles the kernels that they share once.

    `workers` processes compile. A plan is given up after running for `timeout` seconds, or compiling for
    five times as long.
    """

    def __init__(
        self,
        *,
        target: Any = None,
        remote: str | None = None,
        folder: str | os.PathLike[str] | None = None,
        workers: int | None = None,
        timeout: float = 60,
        progress: bool = True,
    ) -> None:
        count = len(os.sched_getaffinity(0)) if workers is None else _positive("workers", workers)
        if not timeout > 0:
            raise ValueError(f"timeout must be a positive number of seconds, not {timeout!r}")
        self._remote = None if remote is None else _address(remote)
        self._target = None if target is None else tvm.target.Target(target)
        self._folder = tuned.user_folder() if folder is None else Path(folder)
        self._timeout, self._progress = timeout, progress
        self._compilers = [Worker(subprocess.DEVNULL) for _ in range(count)]
        self._runner = Worker(subprocess.DEVNULL)
        self._temporary = tempfile.TemporaryDirectory(prefix="tvm_tile_tune_")
        self._built: dict[tuple[str, str], Path | Failure] = {}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        for worker in (*self._compilers, self._runner):
            worker.stop()
        self._temporary.cleanup()

    def tune(self, call: Callable[[], Any], *, trials: int = 48, seconds: float = inf) -> Tuned:
        """Tune the array call that `call()` makes. After `seconds`, the best plan so far wins."""
        _positive("trials", trials)
        deadline = time.monotonic() + seconds
        opened, site, machine = self._open(call)
        path = self._folder / machine.file_name
        _table(path, machine)  # If it cannot be added to, say so before the work.
        search = Search(opened.job.target.tvm, opened.problem, machine.multiprocessors)
        plans = candidates.first_plans(opened.default, search)
        plans += candidates.neighbours(plans[0], search)
        done: dict[Any, Trial] = {}
        with tempfile.TemporaryDirectory(dir=self._temporary.name) as folder:
            attempt = partial(self._attempt, opened, site, Path(folder))
            while plans := [plan for plan in dict.fromkeys(plans) if plan not in done][: trials - len(done)]:
                for trial in attempt(plans):
                    if not done and trial.seconds is None:
                        raise RuntimeError(f"the default plan, {trial.plan}, failed: {trial.error}")
                    done[trial.plan] = trial
                    self._show(f"{len(done):3}/{trials} {trial}")
                    if time.monotonic() > deadline:
                        trials = len(done)
                        break
                plans = candidates.neighbours(min(done.values(), key=_seconds).plan, search)
            # The least of many noisy times is too low, so the leaders are timed again.
            first, *others = done.values()
            leaders = [each for each in sorted(others, key=_seconds) if _seconds(each) < _seconds(first)]
            default, *finalists = attempt([each.plan for each in (first, *leaders[:_FINALISTS])])
        if default.seconds is None:
            default, finalists = first, leaders
        clear_wins = (each for each in finalists if _seconds(each) < (1 - MARGIN) * _seconds(default))
        result = Tuned(
            min(clear_wins, key=_seconds, default=default), default, (*done.values(),), machine, path
        )
        _store(opened, result)
        return result

    def _open(self, call: Callable[[], Any]) -> tuple[OpenCall, device.Site, tuned.Device]:
        target = self._target
        if self._remote is not None and target is None:
            target = targets.cuda(self._gpu(0).arch).tvm
        opened = OpenCall(call, target)
        runs_on, (kind, index) = opened.job.target, opened.job.device
        if runs_on.simulated:
            raise ValueError("the simulator has no clock: tune outside `tt.simulate`, on a real device")
        if not runs_on.is_gpu:
            return opened, device.Site(self._remote, None), tuned.Device.cpu(runs_on.tvm)
        index = index if kind == CUDA and self._remote is None else 0
        machine = self._gpu(index)
        if machine.arch != runs_on.tvm.arch:
            raise ValueError(f"the target is {runs_on.tvm.arch}, but the GPU is {machine.arch}")
        return opened, device.Site(self._remote, index), machine

    def _gpu(self, index: int) -> tuned.Device:
        where = "this machine" if self._remote is None else "{}:{}".format(*self._remote)
        try:
            found = self._runner.call(self._timeout, device.describe_gpu, self._remote, index)
        except Failure as failure:
            raise ConnectionError(f"cannot reach {where}: {failure}") from None
        if found is None:
            hint = "use the cpu engine" if self._remote is None else "name that as the target"
            raise ValueError(f"{where} has no GPU to time on. To tune for its CPU, {hint}")
        return found

    def _attempt(
        self, opened: OpenCall, site: device.Site, folder: Path, plans: Sequence[Any]
    ) -> Iterator[Trial]:
        """Compile all of the plans, then check and time each while nothing else runs."""
        target = str(opened.job.target.tvm)
        keys: dict[Any, list[tuple[str, str]] | Failure] = {}
        for plan in plans:
            try:
                keys[plan] = [(function, target) for function in opened.functions(plan)]
            except (ValueError, TypeError, RuntimeError) as error:
                keys[plan] = Failure(summary(error))
        self._compile([key for each in keys.values() if isinstance(each, list) for key in each])

        for plan, each in keys.items():
            built = [self._built[key] for key in each] if isinstance(each, list) else [each]
            libraries = [library for library in built if isinstance(library, Path)]
            if len(libraries) < len(built):
                yield Trial(plan, error=str(next(f for f in built if isinstance(f, Failure))))
                continue
            call = opened.on_device(plan, libraries, site, folder)
            try:
                yield Trial(plan, self._runner.call(self._timeout, device.measure, call))
            except Failure as failure:
                self._runner.stop()  # After a fault, nothing more runs in that process's GPU context.
                yield Trial(plan, error=str(failure))

    def _compile(self, keys: Sequence[tuple[str, str]]) -> None:
        def build(worker: Worker, item: tuple[int, tuple[str, str]]) -> Path | Failure:
            library = Path(self._temporary.name, f"plan{item[0]}.so")
            try:
                worker.call(5 * self._timeout, device.build, *item[1], library)
            except Failure as failure:
                return failure
            return library

        new = list(
            enumerate((key for key in dict.fromkeys(keys) if key not in self._built), len(self._built))
        )
        for count, ((_, key), built) in enumerate(in_parallel(self._compilers, build, new), 1):
            self._built[key] = built
            self._show(f"compiled {count} of {len(new)}", end="\n" if count == len(new) else "\r")

    def _show(self, text: str, end: str = "\n") -> None:
        if self._progress:
            print(text, end=end, file=sys.stderr, flush=True)


def _seconds(trial: Trial) -> float:
    return inf if trial.seconds is None else trial.seconds


def _positive(name: str, value: Any) -> int:
    if type(value) is not int or value < 1:
        raise ValueError(f"{name} must be a positive integer, not {value!r}")
    return value


def _address(remote: Any) -> device.Remote:
    address, _, key = str(remote).partition("/")
    host, _, port = address.rpartition(":")
    if not (host and port.isdecimal() and 0 < int(port) < 2**16):
        raise ValueError(f"remote must be 'host:port' or 'host:port/key', not {remote!r}")
    return device.Remote(host, int(port), key)


def _table(path: Path, machine: tuned.Device) -> tuned.Table:
    path.parent.mkdir(parents=True, exist_ok=True)
    table = tuned.Table.read(path) if path.exists() else tuned.Table(machine)
    if table.device != machine:
        raise ValueError(f"{path} is for {table.device}, not {machine}: move it away")
    return table


def _store(opened: OpenCall, result: Tuned) -> None:
    """Put the winner in the table, in place of any other of its class."""
    planner, problem = opened.planner, json.loads(json.dumps(opened.problem))
    times = _seconds(result.best), _seconds(result.default)
    stored = _table(result.path, result.device).entries
    kept = (each for each in stored if not tuned.is_same_class(planner, each, problem))
    entries = *kept, tuned.Entry(planner.__name__, problem, result.plan._asdict(), *times)
    tuned.Table(result.device, entries).write(result.path)
    tuned.forget()
    cache.clear()
