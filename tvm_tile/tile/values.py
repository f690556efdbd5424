"""What the Python objects of a kernel share."""

from collections.abc import Sequence

from tvm.ir.expr import ExprOperand

from tvm_tile import ir
from tvm_tile.ir import Expr

from . import snapshots
from .sharing import compact
from .tracing import in_kernel, is_tracing, refuse


class ScriptValue:
    """A Python object that TVMScript may bind to a name."""

    _is_meta_class = True

    def _refuse_test(self) -> None:
        if is_tracing():
            raise refuse(f"a {type(self).__name__} is neither true nor false, and equals no number")

    def __bool__(self) -> bool:
        self._refuse_test()
        return True

    def __eq__(self, other: object) -> bool:
        if isinstance(other, int | float | ExprOperand):
            self._refuse_test()
        return self is other

    __hash__ = object.__hash__


def as_now(values: Sequence[Expr], with_arrays: bool = True) -> list[Expr]:
    """`values`, which later assignments and stores will not change."""
    values = [compact(each) for each in values]
    if is_tracing() or not ir.IRBuilder.is_in_scope():
        return list(values)
    # The host cannot read a GPU's arrays.
    return snapshots.take(values, with_arrays and in_kernel())
