"""What makes a store merge into its array, as `tile.store(window, combine="add")` does."""

from collections.abc import Callable
from typing import Literal, get_args

from tvm import tirx

from tvm_tile import ir
from tvm_tile.ir import Expr
from tvm_tile.ops import CallEffectKind, OpDef, arguments, call, op_attr

from .keys import TRUSTED

Combine = Literal["add", "max", "min"]
MERGES: dict[Combine, Callable[[Expr, Expr], Expr]] = {"add": tirx.Add, "max": tirx.Max, "min": tirx.Min}
DTYPES = ("float16", "bfloat16", "float32", "float64", "int32", "uint32", "int64", "uint64")

MERGED = (
    OpDef("tt.merged", "As all that a store writes: the element merged with `value`, in one atomic step.")
    .arg("value")
    .option("combine", Combine)
    .set_attr(op_attr.TCallEffectKind, CallEffectKind.PURE)
    .set_attr(TRUSTED, True)
    .op()
)


def merged(value: Expr, combine: Combine, dtype: str) -> Expr:
    """What a store gives an array of `dtype`, to merge `value` into it."""
    if combine not in get_args(Combine):
        raise ValueError(f"store: combine must be 'add', 'max', 'min' or None, not {combine!r}")
    if dtype not in DTYPES:
        raise TypeError(f"store: combine={combine!r} needs an array of {', '.join(DTYPES)}, not {dtype}")
    return call(MERGED, ir.cast(dtype, value), combine)


def split(stored: Expr) -> tuple[Expr, Combine | None]:
    """The value that a store gives, and how it is merged, if it is."""
    if not ir.is_call(stored, MERGED):
        return stored, None
    args = arguments(stored)
    return args.value, args.combine
