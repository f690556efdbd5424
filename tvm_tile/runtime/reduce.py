"""`tt.reduce` on arrays."""

from typing import Any

from tvm_tile.schedules import Reduce, ReducePlan
from tvm_tile.schedules.reduce.reductions import Reduction

from .call.array_call import ArrayCall

_reduce = ArrayCall(Reduce)


@_reduce.public
def reduce(
    x: Any,
    op: str | Reduction,
    axis: int | tuple[int, ...] | None = None,
    keepdims: bool = False,
    *,
    out: Any = None,
    engine: str | None = None,
    plan: ReducePlan | None = None,
) -> Any:
    """`x` reduced by `op`: a name such as "sum", "max" or "argmax", or a `Reduction`.

    Axes, result dtypes, NaN, ties and empty axes are as in NumPy.
    """
    return _reduce.run(locals())
