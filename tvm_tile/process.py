"""Keep forks and Ctrl-C out of the middle of a compile.

A fork would copy locks that only the compiling thread can release, LLVM's among them. An interrupt would be
raised in a callback from C++, which may drop it, change its type or corrupt the heap.
"""

import os
import signal
import threading
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType

import tvm_ffi


class _Compilers:
    """The threads that are compiling. A fork waits for all but its own, and holds back new ones."""

    def __init__(self) -> None:
        self._depths: Counter[int] = Counter()
        self._forks = 0
        self._changed = threading.Condition()

    @contextmanager
    def joined(self) -> Iterator[None]:
        thread = threading.get_ident()
        with self._changed:
            self._changed.wait_for(lambda: thread in self._depths or not self._forks)
            self._depths[thread] += 1
        try:
            yield
        finally:
            with self._changed:
                self._depths -= Counter([thread])
                self._changed.notify_all()

    def before_fork(self) -> None:
        with self._changed:
            self._forks += 1
            self._changed.wait_for(lambda: self._depths.keys() <= {threading.get_ident()})

    def after_fork_in_parent(self) -> None:
        with self._changed:
            self._forks -= 1
            self._changed.notify_all()

    def after_fork_in_child(self) -> None:
        self._forks, self._changed = 0, threading.Condition()


class _HeldInterrupt:
    """A handler of SIGINT that notes the first, and passes on a second at once."""

    def __init__(self) -> None:
        self.is_pending = False
        self.previous = signal.signal(signal.SIGINT, self)

    def __call__(self, number: int, frame: FrameType | None) -> None:
        self.is_pending = not self.is_pending
        if not self.is_pending and callable(self.previous):
            self.previous(number, frame)


_compilers = _Compilers()


def hold_forks() -> None:
    os.register_at_fork(
        before=_compilers.before_fork,
        after_in_parent=_compilers.after_fork_in_parent,
        after_in_child=_compilers.after_fork_in_child,
    )


@contextmanager
def undisturbed() -> Iterator[None]:
    """Another thread's fork waits until this ends, and so does Ctrl-C unless it is pressed twice."""
    tvm_ffi.register_error("KeyboardInterrupt", KeyboardInterrupt)  # So that it keeps its type through C++.
    is_main = threading.current_thread() is threading.main_thread()  # No other gets signals.
    handler = signal.getsignal(signal.SIGINT) if is_main else None
    held = _HeldInterrupt() if callable(handler) and not isinstance(handler, _HeldInterrupt) else None
    try:
        with _compilers.joined():
            yield
    finally:
        if held:
            signal.signal(signal.SIGINT, held.previous)
            if held.is_pending:
                signal.raise_signal(signal.SIGINT)
