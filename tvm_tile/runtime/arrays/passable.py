"""Pass NumPy arrays to a built module, which cannot see byte order or whether an array is read-only."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import zip_longest
from typing import Any

import numpy as np

from tvm_tile.schedules.common.views import View

from .kinds import kind_of
from .pointers import may_repeat
from .stretches import stretches


@contextmanager
def passable(args: Sequence[Any], dense: Sequence[bool]) -> Iterator[tuple[Any, ...]]:
    """`args`, with a copy for each array that the module could misread or must not write.

    `dense` says which parameters have no strides. A module does not say which it writes, so the copies tell.
    """
    flags = zip_longest(args, dense[: len(args)], fillvalue=False)
    passed = tuple(_pass(f"argument {n}", *each) for n, each in enumerate(flags))
    before = {n: copy.tobytes() for n, copy in enumerate(passed) if copy is not args[n]}
    yield passed
    for n, content in before.items():
        if passed[n].tobytes() == content:
            continue
        array = args[n]
        if not array.flags.writeable:
            raise ValueError(f"argument {n} is read-only")
        if may_repeat(View("bytes", "uint8", array.shape, array.strides)):
            raise ValueError(f"argument {n} overlaps itself")
        array[...] = passed[n]


def _pass(name: str, array: Any, is_dense: bool) -> Any:
    kind = kind_of(type(array))
    if kind is None or not isinstance(array, np.ndarray):
        return array
    readable = kind.admit(name, array)
    if is_dense and not readable.flags.c_contiguous:
        return readable.copy("C")
    if readable.flags.writeable or not readable.size:
        return readable
    (stretch,) = stretches([readable])
    return stretch.twin(readable, stretch.copy())
