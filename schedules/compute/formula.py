"""What one kernel computes, as expressions in the variables of its axes."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal, TypeAlias

from tvm import tirx

from tvm_tile import ir
from tvm_tile.ir import Buffer, Expr

Axis: TypeAlias = Any
"""An int64 variable that runs from 0."""
Extents = Mapping[Axis, Expr]
Merge = Literal["sum", "prod", "max", "min"]
Precision = Literal["full", "tf32"]
MERGES: dict[Merge, Any] = {"sum": tirx.Add, "prod": tirx.Mul, "max": tirx.Max, "min": tirx.Min}


@dataclass(frozen=True)
class Formula:
    """`out[position] = value`, in which `total` stands for `term` merged over the `reduced` axes."""

    out: Buffer
    position: tuple[Expr, ...]
    """The indices of out. They reach each of its elements once."""
    extents: Extents
    """Of every axis, reduced or not."""
    value: Expr
    total: Expr | None = None
    term: Expr | None = None
    merge: Merge = "sum"
    reduced: tuple[Axis, ...] = ()

    @property
    def spatial(self) -> list[Axis]:
        return [axis for axis in self.extents if ir.mentions(list(self.position), axis)]

    @property
    def element(self) -> Expr:
        return self.out[self.position]

    def value_of(self, value: Expr, total: Expr) -> Expr:
        """`value`, a form of this formula's, for a total that may have been kept in a wider type."""
        return ir.substitute(value, {self.total: ir.cast(ir.dtype_of(self.total), total)})
