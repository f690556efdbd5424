"""Child processes for work that may hang, crash, or leave a GPU's context broken.

Each is TVM's `PopenWorker`. TVM's pool of them will not do: it cannot restart the one process whose GPU has
faulted, and it times out on a Python thread, which a hung call can starve.
"""

import faulthandler
import queue
import sys
import time
import traceback
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from typing import IO, Any, TypeVar

from tvm.support.popen_pool import PopenWorker

T = TypeVar("T")
R = TypeVar("R")


class Failure(Exception):
    """A call in a worker raised, crashed or took too long. The message is one line."""


class Worker:
    """One process. It starts on first use, and again after it has ended."""

    def __init__(self, log: IO[Any] | int | None = None) -> None:
        path = list(sys.path)
        # A lambda travels by value, so it runs before the child can import this package.
        self._process = PopenWorker(lambda: setattr(sys, "path", path), stdout=log, stderr=log)

    def call(self, seconds: float, function: Callable[..., R], *args: Any) -> R:
        """`function(*args)` in the process, which ends if that takes more than `seconds`."""
        start = time.monotonic()
        try:
            self._process.send(_attempt, (seconds, function, args))
            result, error = self._process.recv()
        except ChildProcessError:
            is_late = time.monotonic() - start >= seconds
            raise Failure(f"no answer in {seconds:.0f} s" if is_late else "its process crashed") from None
        if error is not None:
            raise Failure(error)
        return result  # type: ignore[no-any-return]

    def stop(self) -> None:
        self._process.kill()


def in_parallel(
    workers: Sequence[Worker], task: Callable[[Worker, T], R], items: Sequence[T]
) -> Iterator[tuple[T, R]]:
    """`task(worker, item)` for each item. They start in order, and are yielded as they finish."""
    idle: queue.LifoQueue[Worker] = queue.LifoQueue()  # Those that have already started are used again.
    for worker in workers:
        idle.put(worker)

    def run(item: T) -> tuple[T, R]:
        worker = idle.get()
        try:
            return item, task(worker, item)
        finally:
            idle.put(worker)

    threads = ThreadPoolExecutor(len(workers))
    try:
        for future in as_completed([threads.submit(run, item) for item in items]):
            yield future.result()
    finally:
        threads.shutdown(cancel_futures=True)


def summary(error: BaseException) -> str:
    """An exception in one line."""
    return f"{type(error).__name__}: {' '.join(str(error).split())}"[:300]


def _attempt(seconds: float, function: Callable[..., Any], args: tuple[Any, ...]) -> tuple[Any, str | None]:
    # Unlike a Python thread, this watchdog needs no interpreter lock, which a hung call may hold.
    faulthandler.dump_traceback_later(max(seconds, 0.001), exit=True)
    try:
        return function(*args), None
    except Exception as error:
        traceback.print_exc()
        return None, summary(error)
    finally:
        faulthandler.cancel_dump_traceback_later()
