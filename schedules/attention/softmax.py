"""Online softmax: each row's running maximum and sum, as blocks of keys go by."""

import math
from collections.abc import Callable

import numpy as np
from tvm import tirx

from tvm_tile import ir
from tvm_tile import tile as tt
from tvm_tile.ir import Expr
from tvm_tile.tile import fast

LOG2_E = math.log2(math.e)
EXACT = 2.0**23
"""Below this, rounding a row's scaled maximum moves its exponents by less than one."""
SLACK = 8
"""Under a top that lags, weights reach at most 2 to this power."""


def can_fold(scale: Expr) -> bool:
    """Whether a scale can wait until the exponent: it must keep the scores' order, and keep them finite."""
    return isinstance(scale, float) and 2.0**-64 <= scale * LOG2_E <= 1


class OnlineSoftmax:
    """The softmax of rows of scores, or with `folded`, of the scores times that.

    `lags` is for weights that will be rounded to 16 bits. A row's top then follows its maximum only in large
    steps, so most blocks need no rescaling, and a folded score becomes an exponent by one multiply-add.
    """

    def __init__(self, rows: int, dtype: str, folded: float | None, lags: bool) -> None:
        self.rows, self.dtype, self.folded, self.lags = rows, dtype, folded, lags
        self._scales_first = lags and folded is not None
        """Whether a score is made an exponent of 2 before the shift is taken from it, and not after."""
        self._power = 2.0 ** math.ceil(math.log2((folded or 1) * LOG2_E))
        """The power of two at or above what turns a score into an exponent of 2."""
        # A top of -inf would make NaN of a dropped key's weight.
        lowest, gain = float(np.finfo(dtype).min), max(self._power, 1) if self._scales_first else 1
        self.top = tt.RowWise(rows, tt.Filled(lowest / gain), dtype=dtype, name="top")
        self.shift = tt.RowWise(rows, tt.Filled(lowest), dtype=dtype, name="shift")
        """What each row's weights are relative to."""
        self.total = tt.RowWise(rows, dtype=dtype, name="total")
        self.sink: tt.RowWise | None = None

    def _number(self, value: float) -> Expr:
        return ir.cast(self.dtype, value)

    def _factor(self, top: Expr) -> Expr:
        """What turns a folded score into an exponent of 2."""
        assert self.folded is not None
        factor = self.folded * LOG2_E
        # Scores so large that their own rounding decides the result take a power of two, which is exact.
        power = self._number(self._power)
        return tirx.Select(tirx.abs(top) < self._number(EXACT / factor), self._number(factor), power)

    def update(self, scores: tt.BounceTile, valid: Expr | None = None) -> tt.RowWise:
        """Turn scores into weights, in place. Returns what the earlier weights must be multiplied by.

        From the column `valid` on, every score is -inf.
        """
        top, shift, old = self.top, self.shift, tt.RowWise(self.shift, name="old")
        # A NaN reaches the total, whatever becomes of the maximum.
        largest = tt.RowWise(top, name="largest") if self.lags else top
        tt.reduce_rows([largest], [scores], lambda a, b: [fast.maximum(a[0], b[0])], valid)
        if self.lags:
            slack = self._number(SLACK / self._power)
            top.load(lambda i: tirx.Select(largest[i] - top[i] > slack, largest[i], top[i]))
        shift.load((lambda i: top[i] * self._factor(top[i])) if self._scales_first else top)

        def power(exponent: Expr) -> Expr:
            factor = self._number((self.folded or 1) * LOG2_E)
            return fast.exp2(exponent if self._scales_first else exponent * factor)

        if self._scales_first:
            scores.load(lambda i, j: power(scores[i, j] * self._factor(top[i]) - shift[i]))
        else:
            scores.load(lambda i, j: power(scores[i, j] - shift[i]))
        fade = tt.RowWise(self.rows, lambda i: power(old[i] - shift[i]), name="fade")
        self.total.load(lambda i: fast.multiply(self.total[i], fade[i]))
        scores.row_sum(into=self.total, valid=valid)
        return fade

    def add_sink(self, logit: Callable[[Expr], Expr]) -> None:
        """After the last block, add one more term to each row's denominator."""
        self.sink = tt.RowWise(self.rows, logit, dtype=self.dtype, name="sink")

    def _largest(self, i: Expr) -> Expr:
        return self.top[i] * self._number(self.folded or 1)

    def inverse_total(self, empty: float) -> tt.RowWise:
        """What turns weights into probabilities. It is `empty` for a row with no key."""
        zero = self._number(0)

        def inverse(i: Expr) -> Expr:
            total = self.total[i]
            whole = total if self.sink is None else total + tirx.exp(self.sink[i] - self._largest(i))
            return tirx.Select(total == zero, self._number(empty), fast.reciprocal(whole))

        return tt.RowWise(self.rows, inverse)

    def log_sum_exp(self, i: Expr) -> Expr:
        top, rest = self.log_parts(i)
        return top + rest

    def log_parts(self, i: Expr) -> tuple[Expr, Expr]:
        """A row's top, and the log of its sum relative to that."""
        if self.sink is None:
            return self._largest(i), tirx.log(self.total[i])
        top = tirx.max(self._largest(i), self.sink[i])
        return top, tirx.log(self.total[i] * tirx.exp(self._largest(i) - top) + tirx.exp(self.sink[i] - top))
