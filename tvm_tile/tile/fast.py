"""Approximations that a kernel asks for by name, such as `T.tt.fast_exp(x)`.

On a GPU each is one or two float32 instructions. The CPU has short forms of the two exponentials.
It gets the accurate function for the rest, and so does float64.
"""

import math
from collections.abc import Callable
from functools import partial

from tvm import tirx

from tvm_tile.ir import Expr, dtype_of
from tvm_tile.ops import Arguments, call, op_attr

from .primitives import pure

INSTRUCTIONS: dict[str, tuple[str, float, float]] = {}
"""For each op's name: its PTX instruction, and the factors of that one's argument and of its result."""
_FLOATS = ("float32", "float64")


def _check_dtypes(args: Arguments) -> None:
    if len({dtype_of(each) for each in vars(args).values()}) > 1:
        raise TypeError("both arguments need one dtype")


def _define(
    name: str,
    instruction: str,
    accurate: Callable[..., Expr],
    arguments: str = "x",
    before: float = 1,
    after: float = 1,
) -> Callable[..., Expr]:
    definition = pure(f"tt.fast_{name}", f"A GPU's own {name}, which is PTX's {instruction}.")
    for each in arguments:
        definition.arg(each, dtype=_FLOATS)
    definition.set_attr(op_attr.FLowerIntrinsic("default"), lambda each: accurate(*each.args))
    INSTRUCTIONS[definition.name] = instruction, before, after
    return partial(call, definition.validate(_check_dtypes).op())


exp2 = _define("exp2", "ex2.approx.ftz.f32", tirx.exp2)
exp = _define("exp", "ex2.approx.ftz.f32", tirx.exp, before=1 / math.log(2))
log2 = _define("log2", "lg2.approx.ftz.f32", tirx.log2)
log = _define("log", "lg2.approx.ftz.f32", tirx.log, after=math.log(2))
sin = _define("sin", "sin.approx.ftz.f32", tirx.sin)
cos = _define("cos", "cos.approx.ftz.f32", tirx.cos)
tanh = _define("tanh", "tanh.approx.f32", tirx.tanh)
sqrt = _define("sqrt", "sqrt.approx.ftz.f32", tirx.sqrt)
rsqrt = _define("rsqrt", "rsqrt.approx.ftz.f32", tirx.rsqrt)
reciprocal = _define("reciprocal", "rcp.approx.ftz.f32", lambda x: 1 / x)
multiply = _define("multiply", "mul.f32", tirx.Mul, "xy")
"""If x is a running sum, threads may each scale their own terms of it, so y must be finite."""
divide = _define("divide", "div.approx.ftz.f32", tirx.Div, "xy")
maximum = _define("max", "max.f32", lambda x, y: tirx.Select(x > y, x, y), "xy")
