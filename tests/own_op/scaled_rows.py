"""An op from outside the package, declared once."""

from collections.abc import Callable
from typing import NamedTuple

from tvm import tirx

import tvm_tile as tt
from tvm_tile.schedules.common import user_functions


class ScalePlan(NamedTuple):
    rows: int
    columns: int = 64


def plan_scale(target, engine: str | None, rows: int) -> ScalePlan:
    return ScalePlan(16 if rows < 1000 else 32)


class ScaledRows(tt.WholeOp, name="outside.scaled_rows"):
    """Y = after(X * Weights + shift), with a weight for each column. Squares is Y * Y."""

    X: tt.View = tt.reads("float32")
    Weights: tt.View = tt.reads("float32")
    Y: tt.View = tt.writes("float32")
    shift: float = 0.0
    after: Callable | None = tt.user_function()
    Squares: tt.View | None = tt.writes("float32", optional=True)

    planner = plan_scale

    def results(self):
        return {"Y": (self.X.shape, "float32"), "Squares": (self.X.shape, "float32")}

    def rules(self):
        return [*super().rules(), (self.Weights.shape[0] == self.X.shape[1], "each column needs a weight")]

    def argument_dtypes(self, name):
        return ["float32"]

    def problem(self):
        return {"rows": self.X.shape[0]}

    def describe(self, plan, target):
        after = (lambda x: x) if self.after is None else user_functions.read("after", self.after, "float32")
        with tt.grid(*map(tirx.ceildiv, self.X.shape, plan), engine=self.engine) as (down, across):
            corner = down * plan.rows, across * plan.columns
            x, weights = tt.Tile(tt.Strided(self.X.buffer, corner, tuple(plan))), self.Weights.buffer
            y = tt.Tile(x.shape, lambda i, j: after(x[i, j] * weights[corner[1] + j] + self.shift))
            y.store(tt.Strided(self.Y.buffer, corner, y.shape))
            if self.Squares is not None:
                y.store(tt.Strided(self.Squares.buffer, corner, y.shape), lambda i, j: y[i, j] * y[i, j])
