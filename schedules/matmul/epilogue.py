"""A matmul's epilogue: the scales, the bias and the activation that its sums meet before they are stored."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial, reduce
from typing import Any

from tvm import tirx

from tvm_tile import ir
from tvm_tile.ir import Buffer, Expr
from tvm_tile.schedules.common import operands as op
from tvm_tile.schedules.common import user_functions
from tvm_tile.schedules.common.views import View
from tvm_tile.tile import fast
from tvm_tile.tile.primitives import accumulator_dtype
from tvm_tile.tile.reduce_range import strides_of

from .canonical import broadcast_shape

SCALES = ("scale_a", "scale_b")
ELEMENTWISE = ("bias", "gate", "residual")
"""These may have an element for each of the result's."""
Reader = Callable[[Buffer], Expr]
"""Gives an array's element for one position of the result."""

# log2 of the normal distribution's tail beyond t, as polynomials that fall for all t >= 0. The longer one
# gives the tail to within 3e-8, as erf would in float32.
_LOG2_TAIL = (
    *(-1, -1.1511052, -0.4592082, -0.052496195, 0.0070634442),
    *(-0.00013695688, -0.00018617099, 3.9375594e-05, -2.8347256e-06),
)
_SHORT_LOG2_TAIL = (
    *(-0.99999684, -1.1512122, -0.45861417, -0.053754565),
    *(0.0083797142, -0.00089108771, 5.5781194e-05, -1.5071235e-06),
)


def _relu(x: Expr) -> Expr:
    zero = ir.cast(ir.dtype_of(x), 0)
    return tirx.Select(x < zero, zero, x)


def _gelu(x: Expr) -> Expr:
    number = partial(ir.cast, ir.dtype_of(x))
    if ir.dtype_of(x) == "float32":
        return _gelu_by_tail(_LOG2_TAIL, tirx.exp2, x)
    return x * number(0.5) * (number(1) + tirx.erf(x * number(math.sqrt(0.5))))


def _gelu_by_tail(terms: Sequence[float], exp2: Callable[[Expr], Expr], x: Expr) -> Expr:
    """GELU in half the instructions of erf."""
    number, size = partial(ir.cast, ir.dtype_of(x)), tirx.abs(x)
    tail = exp2(reduce(lambda total, term: total * size + term, map(number, terms[::-1])))
    return x * tirx.Select(x < number(0), tail, number(1) - tail)


_short_gelu = partial(_gelu_by_tail, _SHORT_LOG2_TAIL, fast.exp2)
"""To a small part of the last place of a 16-bit float."""


def _gated(x: Expr, gate: Expr) -> Expr:
    """`x / (1 + 2 ** gate)`."""
    return fast.divide(x, ir.cast(ir.dtype_of(x), 1) + fast.exp2(gate))


def _gelu_tanh(x: Expr) -> Expr:
    # (1 + tanh(u)) / 2 is the sigmoid of 2u. A GPU's own tanh has only 11 bits.
    number, slope = partial(ir.cast, ir.dtype_of(x)), -2 * math.sqrt(2 / math.pi) / math.log(2)
    return _gated(x, x * (number(slope) + x * x * number(0.044715 * slope)))


def _silu(x: Expr) -> Expr:
    return _gated(x, x * ir.cast(ir.dtype_of(x), -1 / math.log(2)))


EPILOGUES = {"relu": _relu, "gelu": _gelu, "gelu_tanh": _gelu_tanh, "silu": _silu}


def working_dtype(operand: str, result: str) -> str:
    """The dtype in which an epilogue computes, which is also that of a user function's argument."""
    sums = result if result in ("float64", "int64") else accumulator_dtype(operand)
    return "float32" if "float" in result and "float" not in sums else sums


@dataclass(frozen=True)
class Epilogue:
    """`activation(sum * scales + bias) * gate + residual` in `dtype`. The arrays broadcast to the result."""

    dtype: str
    scales: tuple[Buffer, ...] = ()
    bias: Buffer | None = None
    activation: Callable[[Expr], Expr] | None = None
    gate: Buffer | None = None
    residual: Buffer | None = None

    @property
    def is_affine(self) -> bool:
        return bool(self.scales) or self.bias is not None

    @property
    def joins(self) -> list[Buffer]:
        """The arrays that are read after the activation."""
        return [each for each in (self.gate, self.residual) if each is not None]

    @property
    def is_fused(self) -> bool:
        return self.is_affine or self.activation is not None or bool(self.joins)

    @property
    def has_matrix_bias(self) -> bool:
        return self.bias is not None and is_matrix(self.bias)

    def element(self, array: Buffer, index: Sequence[Expr]) -> Expr:
        # Clamping both broadcasts and stays inside. With no branch, equal loads are made once.
        pairs = zip(array.shape, index[len(index) - len(array.shape) :], strict=True)
        at = [0 if ir.constant(size) == 1 else tirx.min(i, ir.i32(size) - 1) for size, i in pairs]
        return ir.cast(self.dtype, array[tuple(at)])

    def affine(self, total: Expr, index: Sequence[Expr], bias: Expr | None = None) -> Expr:
        """The sum at `index`, which may lie past the end, scaled and with its bias, unless that is given."""
        element = partial(self.element, index=index)
        value = reduce(lambda value, scale: value * element(scale), self.scales, ir.cast(self.dtype, total))
        if self.bias is None:
            return value
        return value + (element(self.bias) if bias is None else ir.cast(self.dtype, bias))

    def activate(self, value: Expr) -> Expr:
        return value if self.activation is None else self.activation(value)

    def join(self, value: Expr, read: Reader) -> Expr:
        """An activated value, times its gate and plus its residual."""
        if self.gate is not None:
            value *= ir.cast(self.dtype, read(self.gate))
        if self.residual is not None:
            value += ir.cast(self.dtype, read(self.residual))
        return value

    def apply(self, total: Expr, index: Sequence[Expr]) -> Expr:
        """The result at `index`, from its sum."""
        return self.join(self.activate(self.affine(total, index)), partial(self.element, index=index))


def activation_of(epilogue: Any, dtype: str, result: View) -> Callable[[Expr], Expr] | None:
    """A call's `epilogue`, a name or a traced function, as a function of sums of `dtype`."""
    if epilogue is None:
        return None
    if isinstance(epilogue, str):
        return _short_gelu if epilogue == "gelu" and result.itemsize < 4 else EPILOGUES[epilogue]
    is_empty = tirx.any(*(ir.i32(extent) == 0 for extent in op.shape_of(result)))
    return user_functions.read(
        "epilogue", epilogue, dtype if "float" in result.dtype else result.dtype, is_empty
    )


def epilogue_of(args: Any) -> Epilogue:
    """The epilogue that a call asks for. Call it in a description, outside `tt.grid`."""
    dtype = working_dtype(args.A.dtype, args.C.dtype)
    epilogue = activation_of(args.epilogue, dtype, args.C)
    arrays = {name: _array(getattr(args, name, None)) for name in (*SCALES, *ELEMENTWISE)}
    scales = tuple(arrays[name] for name in SCALES if arrays[name] is not None)
    for name in ELEMENTWISE:
        if arrays[name] is not None and is_matrix(arrays[name]):
            arrays[name] = _stretched(arrays[name], op.shape_of(args.C)[-2:])
    return Epilogue(dtype, scales, arrays["bias"], epilogue, arrays["gate"], arrays["residual"])


def is_matrix(array: Buffer) -> bool:
    return len(array.shape) > 1 and 1 not in map(ir.constant, list(array.shape)[-2:])


def _stretched(array: Buffer, shape: Sequence[Expr]) -> Buffer:
    """A view whose last axes have this shape, even if the array's turn out to have length 1."""
    extents, strides = list(array.shape), strides_of(array)
    for axis in (-2, -1):
        if not ir.proves(ir.i32(extents[axis]) == shape[axis]):
            repeats = ir.i32(extents[axis]) < shape[axis]
            extents[axis], strides[axis] = shape[axis], tirx.Select(repeats, ir.i64(0), strides[axis])
    return op.view(array, extents, strides)


def _array(view: View | None) -> Buffer | None:
    return None if view is None else view.with_rank(1).buffer


def epilogue_rules(args: Any) -> list[op.Rule]:
    """What the shapes of the epilogue's arrays must keep."""
    c = op.shape_of(args.C)
    shapes = {name: op.shape_of(view) for name, view in args.arrays(*ELEMENTWISE, *SCALES).items()}
    wanted = {name: broadcast_shape(name, c) for name in shapes}
    return [
        (
            op.broadcasts(shape, wanted[name]),
            f"tt.matmul: {name} of shape {op.show(shape)} does not broadcast to {op.show(wanted[name])}",
        )
        for name, shape in shapes.items()
    ]


def check_activation(epilogue: Any, result: str) -> None:
    if not isinstance(epilogue, str):
        return
    if epilogue not in EPILOGUES:
        names = ", ".join(map(repr, EPILOGUES))
        raise ValueError(f"epilogue must be a function or one of {names}, not {epilogue!r}")
    if epilogue != "relu" and "float" not in result:
        raise TypeError(f"the epilogue {epilogue!r} needs a float result, not {result}; give a scale")


def check_epilogue(args: Any) -> None:
    """Refuse a bias, a scale or an epilogue that does not suit the dtypes."""
    a, c, epilogue = args.A.dtype, args.C.dtype, args.epilogue
    given = args.arrays(*ELEMENTWISE, *SCALES)
    is_scaled = any(name in given for name in SCALES)
    if ("float" in a or is_scaled) != ("float" in c) or c == "bool":
        also = " and there is a scale" if is_scaled else ""
        raise TypeError(f"C cannot be {c} when A and B are {a}{also}")
    for name, view in given.items():
        dtype = view.dtype
        if "float8" in dtype or ("float" if "float" in c else "int") not in dtype:
            kind = "a float of 16 bits or more" if "float" in c else "an integer"
            raise TypeError(f"{name} must be {kind} when the result is {c}, not {dtype}")
    check_activation(epilogue, c)
    read = [view.source for view in given.values()] + user_functions.arrays_in(epilogue)
    if any(args.C.source.same_as(each) for each in read):
        raise ValueError("C must not be the same buffer as the bias, a scale or an array of the epilogue")
