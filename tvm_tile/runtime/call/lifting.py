"""Python functions as the arguments of an array call. The arrays that they capture become kernel arguments.

`lift` runs on every call, and `traced` only when a call is prepared.
"""

from collections.abc import Hashable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cache, partial
from typing import Any

import tvm

from tvm_tile import ir
from tvm_tile.ir import Buffer
from tvm_tile.runtime.arrays.dtypes import dtype_name
from tvm_tile.schedules.common import user_functions
from tvm_tile.schedules.common.whole_op import WholeOp

from .captures import Captures
from .job import Job
from .stand_ins import stand_in


@dataclass(frozen=True)
class _Lifted:
    """A function whose arrays have been moved among a call's arguments."""

    key: Hashable
    untraced: list[Captures] = field(compare=False)
    """It is emptied by tracing, since the key of a prepared call must keep no array alive."""


def _labels(name: str, captures: Captures) -> dict[str, Any]:
    """Each array that the function `name` captures, by its name as an argument."""
    arrays: dict[str, Any] = {}
    for variable, array in captures.arrays:
        label = f"{variable}, which {name} captures,"
        arrays[f"{label} as array {len(arrays)}," if label in arrays else label] = array
    return arrays


def lift(arguments: dict[str, Any], name: str) -> dict[str, Any]:
    """A call's arguments, in which the function `name` is a constant if all that it captures is known.

    A later call with the same code and captures then skips tracing. Other functions are traced every time.
    """
    captures = Captures(name, arguments[name])
    key = captures.key()
    return (
        arguments if key is None else {**arguments, **_labels(name, captures), name: _Lifted(key, [captures])}
    )


def traced(job: Job, call: WholeOp, name: str, extents: Sequence[int]) -> tuple[Any, ...]:
    """The call's function `name` as a template and the arrays that it reads.

    Its last arguments are positions, along axes of these `extents`.
    """
    if not (callable(job[name]) or isinstance(job[name], _Lifted)):
        wanted = "a name or a function" if call.fields[name].takes_names else "a function"
        raise TypeError(f"{name} must be {wanted}, not {type(job[name]).__name__}")
    dtypes = call.argument_dtypes(name)
    is_lifted = isinstance(job[name], _Lifted)
    captures = job[name].untraced.pop() if is_lifted else Captures(name, job[name])
    arrays = _labels(name, captures)
    labels = {id(array): label for label, array in arrays.items()}
    read: dict[Buffer, str] = {}

    def buffer_for(array: Any) -> Buffer:
        dtype = dtype_name(labels[id(array)], array.dtype)
        buffer = ir.buffer(f"captured{len(read)}", [1] * max(len(array.shape), 1), dtype, "global")
        read[buffer] = labels[id(array)]
        return buffer

    function = captures.replaced(lambda called, x: stand_in(called, x, cache(partial(buffer_for, x))))
    try:
        value = user_functions.trace(name, function, *dtypes)
    finally:
        captures.restore()
    buffers = user_functions.arrays_in(value)
    if not set(buffers) <= set(read):
        raise TypeError(f"{name} reads a TVMScript buffer; an array call can only capture arrays")
    job.arguments |= {read[each]: arrays[read[each]] for each in buffers}
    views = {each: job.array(read[each]).with_rank(1).unaligned() for each in buffers}
    for label in arrays if is_lifted else ():
        with suppress(TypeError, ValueError):  # An array that no kernel takes only keeps the call uncached.
            job.array(label)
    value = user_functions.fitted(
        value, len(dtypes), extents, {each: view.shape for each, view in views.items()}
    )
    return user_functions.Template(tvm.ir.save_json([buffers, value]), value, tuple(buffers)), *views.values()
