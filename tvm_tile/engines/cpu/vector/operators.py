"""Arithmetic that reads the same on scalars and on vectors."""

from collections.abc import Sequence
from typing import Any

from tvm import tirx

from tvm_tile import ir
from tvm_tile.engines.cpu.isa import Isa
from tvm_tile.ir import Code, Expr

from .vectors import bind, broadcast, element_type, lanes_of, vector_type


def constant_like(value: Expr, number: float) -> Expr:
    """A constant of the type of `value`."""
    return broadcast(tirx.const(number, element_type(value)), lanes_of(value))


def convert(dtype: str, value: Expr) -> Expr:
    if dtype == "bool" and element_type(value) != "bool":
        return tirx.Not(tirx.EQ(value, constant_like(value, 0)))
    return value if element_type(value) == dtype else tirx.Cast(vector_type(dtype, lanes_of(value)), value)


def as_type(dtype: str, value: Expr) -> Expr:
    """The same bits, as elements of another type."""
    lanes = lanes_of(value) * ir.itemsize(element_type(value)) // ir.itemsize(dtype)
    return tirx.reinterpret(vector_type(dtype, lanes), value)


def matched(*values: Expr) -> list[Expr]:
    """The values, as vectors if any of them is one."""
    lanes = max(map(lanes_of, values))
    return [broadcast(each, lanes) for each in values]


def select(condition: Expr, then: Expr, otherwise: Expr) -> Expr:
    return tirx.Select(*matched(condition, then, otherwise))


def is_nan(x: Expr) -> Expr:
    return tirx.Not(tirx.EQ(x, x))


def llvm(name: str, *args: Expr) -> Expr:
    """An LLVM intrinsic whose result has the type of its first argument."""
    return tirx.call_llvm_pure_intrin(args[0].ty, f"llvm.{name}", *args)


def whole(value: Expr) -> Expr:
    """A value that LLVM computes as it is written, and stores in every lane.

    It would otherwise store only the lanes that a choice changes, which AMD does slowly.
    """
    dtype = element_type(value)
    if dtype == "bool" or ir.itemsize(dtype) < 4:
        return value
    return as_type(dtype, llvm("arithmetic.fence", as_type(f"float{8 * ir.itemsize(dtype)}", value)))


def reduce_lanes(name: str, vector: Expr) -> Expr:
    """One of LLVM's reductions over a vector's lanes."""
    return tirx.call_llvm_pure_intrin(element_type(vector), f"llvm.vector.reduce.{name}", vector)


def lane(vector: Expr, n: int) -> Expr:
    return vector if lanes_of(vector) == 1 else tirx.Shuffle([vector], [n])


def polynomial(x: Expr, coefficients: Sequence[float]) -> Expr:
    """The constant term comes first."""
    result = constant_like(x, coefficients[-1])
    for coefficient in coefficients[-2::-1]:
        result = result * x + constant_like(x, coefficient)
    return result


class CodeWriter:
    """Straight-line code that is being written for one instruction set."""

    def __init__(self, isa: Isa) -> None:
        self.isa = isa
        self.code: list[Code] = []

    def let(self, value: Any) -> Expr:
        return bind(self.code, value)


def clamp(out: CodeWriter, x: Expr, limit: float) -> Expr:
    """Keeps NaN, as TVM's min and max give their second argument if either is NaN."""
    return out.let(tirx.Min(constant_like(x, limit), out.let(tirx.Max(constant_like(x, -limit), x))))
