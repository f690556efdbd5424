"""TVM's `LegalizeOps`, with our own rules where its fail or warn."""

from typing import Any

from tvm import relax, te

from tvm_tile import ir
from tvm_tile.ir import Expr

from .tensors import dtype_of, is_known, number_of, shape_of


def legalize_ops() -> Any:
    return relax.transform.LegalizeOps({"relax.take": _take, "relax.full": _full})


def _stock(builder: Any, call: Expr) -> Expr:
    return call.op.get_attr("FLegalize")(builder, call)


def _take(builder: Any, call: Expr) -> Expr:
    """TVM's warns that a bad index would crash, which our kernels check."""
    if call.attrs.mode != "fast" or call.attrs.axis is None or not is_known(call.args[1]):
        return _stock(builder, call)
    axis = call.attrs.axis % call.args[0].ty.ndim

    def gather(x: Any, indices: Any) -> Any:
        stop = axis + indices.ndim
        shape = [*x.shape[:axis], *indices.shape, *x.shape[axis + 1 :]]
        return te.compute(shape, lambda *at: x[(*at[:axis], indices[at[axis:stop]], *at[stop:])], "take")

    return builder.call_te(gather, *call.args)


def _full(builder: Any, call: Expr) -> Expr:
    """TVM's raises TypeError for an infinity, as a mask has."""
    number = number_of(call.args[1])
    if number is None or not is_known(call) or "float" not in dtype_of(call):
        return _stock(builder, call)

    def filled(shape: Any) -> Any:
        return te.compute(shape, lambda *_: ir.cast(dtype_of(call), number), "full")

    return builder.call_te(filled, list(shape_of(call)))
