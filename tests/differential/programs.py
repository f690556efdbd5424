"""A random kernel as plain data, which `build` makes a PrimFunc of and `evaluate` works out in NumPy.

A statement is a tuple whose first item names it:

    ("tile", name, role, shape, dtype, source)      ("load", name, source)
    ("store", name, window, expression or None)     ("product", c, a, b)
    ("reduce", merge, rows, tile, is_new)           ("argmax", rows, places, tile, columns)
    ("columns", merge, columns, tile, is_new)       ("merge", name, window, combine)
    ("scan", merge, name, tile, axis, reverse, carry or None)
    ("scalar", name, expression)                    ("variable", name, expression)
    ("assign", name, expression)                    ("if", condition, body, otherwise)
    ("for", name, start, stop, stages or None, body)
    ("while", name, start, stop, body)              ("jump", condition, "break" or "continue")
    ("print", name)

A source is a Window, a tile's name, a Node for a function of the coordinates, or a number to fill with.
"""

from dataclasses import dataclass, field
from typing import NamedTuple

FLOAT8 = ("float8_e4m3fn", "float8_e5m2")
FLOATS = ("float16", "bfloat16", "float32", "float64", *FLOAT8)
INTEGERS = tuple(f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64))
DTYPES = (*FLOATS, *INTEGERS, "bool")


class Node(NamedTuple):
    """An expression. The leaves are "number", "name" (i, j or a scalar), "tile", "array" and "staged"."""

    op: str
    dtype: str
    args: tuple


class Window(NamedTuple):
    """The arguments of `tt.Strided`. With `gathers`, the origin is a function of the row, "i"."""

    array: str
    origin: tuple
    shape: tuple
    axes: tuple
    valid: tuple
    fill: float
    gathers: bool


@dataclass
class Program:
    grid: tuple
    options: dict
    rows: int
    """Those of every tile in registers."""
    operand: str | None
    """The dtype that its products multiply."""
    arrays: dict = field(default_factory=dict)
    """Each array's first contents."""
    outputs: list = field(default_factory=list)
    symbolic: list = field(default_factory=list)
    """The arrays whose sizes are known only at run time."""
    is_old_gpu: bool = False
    """Whether the engines that can run on sm_75 do."""
    has_one_variant: bool = False
    """Whether the function says which arrays are aligned, which halves the time to compile it."""
    is_terse: bool = False
    """Whether it is written with operators on tiles, and with slices, wherever those can say the same."""
    body: list = field(default_factory=list)
