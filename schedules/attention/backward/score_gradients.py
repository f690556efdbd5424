"""One tile of weights, computed again, and the gradient of its scores."""

from collections.abc import Callable
from typing import Any

from tvm import tirx

from tvm_tile import ir
from tvm_tile import tile as tt
from tvm_tile.ir import Buffer, Expr
from tvm_tile.schedules.attention.dropout import Dropout, gain
from tvm_tile.schedules.attention.key_ranges import Keys
from tvm_tile.schedules.attention.scores import Entries, Scores
from tvm_tile.schedules.attention.softmax import LOG2_E
from tvm_tile.schedules.common.derivatives import derivative
from tvm_tile.tile import fast

from .plan import AttentionBackwardPlan
from .row_terms import RowTerms


def key_operand(plan: AttentionBackwardPlan, tile: tt.Staged) -> Any:
    """K or V in its role for a `ScoreTile`. Make it outside the loop, since an engine may rearrange it."""
    return tile if plan.transposed else tt.Key(tile)


class ScoreTile:
    """A tile that is indexed by a row and a key, whichever of them lies down it."""

    def __init__(self, plan: AttentionBackwardPlan, dtype: str, name: str) -> None:
        self._is_transposed, self._dtype = plan.transposed, dtype
        self.tile = tt.BounceTile(self._turned(plan.rows, plan.keys), dtype=dtype, name=name)

    def _turned(self, a: Any, b: Any) -> tuple[Any, Any]:
        return (b, a) if self._is_transposed else (a, b)

    def __getitem__(self, position: tuple[Expr, Expr]) -> Expr:
        return self.tile[self._turned(*position)]

    def load(self, entries: Entries) -> None:
        self.tile.load(lambda i, j: entries(*self._turned(i, j)))

    def add_product(self, of_rows: tt.Staged, of_keys: Any) -> None:
        """`of_keys` is from `key_operand`."""
        if self._is_transposed:
            self.tile.add_product(of_keys, of_rows.T)
        else:
            self.tile.add_product(of_rows, of_keys)

    def operand(self, dtype: str, name: str) -> Any:
        """Its values, with keys down the rows."""
        if self._is_transposed:
            return tt.Query(self.tile, dtype=dtype, name=name)
        return self.staged(dtype, name)[0]

    def staged(self, dtype: str, name: str) -> tuple[Any, Any]:
        """Its values with keys down the rows, and with keys across."""
        if self._is_transposed:
            values = tt.Staged(self.tile, dtype=dtype, name=name)
            return values, values.T
        operand = self.tile if dtype == self._dtype else tt.Query(self.tile, dtype=dtype, name=name)
        return operand.T, operand

    def for_each_row(self, window: tt.Strided) -> Any:
        return (tt.ColumnWise if self._is_transposed else tt.RowWise)(window)

    def sum_over(self, axis: int) -> Any:
        """Over the rows for 0, and over the keys for 1."""
        return self._turned(self.tile.column_sum, self.tile.row_sum)[axis]()

    def store(self, window: tt.Strided) -> None:
        self.tile.store(window.T if self._is_transposed else window)


class ScoreGradients:
    def __init__(self, scoring: Scores, terms: RowTerms, plan: AttentionBackwardPlan) -> None:
        self.scoring, self.problem, self.terms, self.plan = scoring, scoring.problem, terms, plan
        self._slope = self.problem.score_mod and derivative(self.problem.score_mod)

    def _number(self, value: Expr) -> Expr:
        return ir.cast(self.scoring.dtype, value)

    def tile(self, name: str) -> ScoreTile:
        return ScoreTile(self.plan, self.scoring.dtype, name)

    def compute(
        self,
        operands: tuple[Any, ...],
        keys: Keys,
        first: Expr,
        is_edge: Expr,
        dropout: Dropout | None,
        is_of_products: bool,
    ) -> tuple[ScoreTile, ScoreTile]:
        """From tiles of Q, K, V and dO: the weights that dropout keeps, and the gradient of the scores.

        With `is_of_products`, the gradient is taken back through score_mod and the cap, up to the scale.
        """
        q, k, v, dout = operands
        weights, gradient, zero = self.tile("weights"), self.tile("gradient"), self._number(0)

        def of_rows(array: Buffer) -> Any:
            return weights.for_each_row(keys.rows.window(array, None))

        weights.add_product(q, k)
        gradient.add_product(dout, v)
        self.scoring.scale(weights)
        slopes = self._slopes(weights, keys, first) if is_of_products else None
        self.scoring.modify(weights, keys, first, self.scoring.mask_block(keys, first))
        self.scoring.drop(weights, is_edge, lambda i, j: keys.has(i, first, j, self.scoring.masks_edges))
        self._exponentiate(weights, of_rows)

        delta = of_rows(self.terms.deltas)
        if dropout is not None:
            factor = self._number(gain(self.problem.call.dropout))

            def is_kept(i: Expr, j: Expr) -> Expr:
                return dropout.keeps(*keys.position(i, first + j)[1:])

            # The sign remembers a dropped weight, which saves a second hash.
            weights.load(lambda i, j: tirx.Select(is_kept(i, j), weights[i, j], -weights[i, j]))
            gradient.load(lambda i, j: tirx.Select(weights[i, j] > zero, gradient[i, j] * factor, zero))
            gradient.load(lambda i, j: tirx.abs(weights[i, j]) * (gradient[i, j] - delta[i]))
        else:
            gradient.load(lambda i, j: weights[i, j] * (gradient[i, j] - delta[i]))
        if slopes is not None:  # At a dropped key, the slope may be anything.
            gradient.load(
                lambda i, j: tirx.Select(weights[i, j] == zero, zero, gradient[i, j] * slopes[i, j])
            )
        if dropout is not None:
            weights.load(lambda i, j: tirx.Select(weights[i, j] < zero, zero, weights[i, j]))
        return weights, gradient

    def _slopes(self, scores: ScoreTile, keys: Keys, first: Expr) -> ScoreTile | None:
        """Those of the cap and of score_mod together, at scores that have been capped."""
        cap = self.problem.call.softcap
        if cap is None and self._slope is None:
            return None

        def slope(i: Expr, j: Expr) -> Expr:
            score, value = scores[i, j], self._number(1)
            if cap is not None:
                tanh = score * self._number(1 / cap)
                value -= tanh * tanh
            if self._slope is not None:
                value *= self._slope.unchecked(score, *keys.position(i, first + j))
            return value

        slopes = self.tile("slopes")
        slopes.load(slope)
        return slopes

    def _exponentiate(self, scores: ScoreTile, of_rows: Callable[[Buffer], Any]) -> None:
        shift, folded, log2_e = of_rows(self.terms.shifts), self.scoring.folded, self._number(LOG2_E)
        if folded:
            scores.load(lambda i, j: fast.exp2(scores[i, j] * self._number(folded * LOG2_E) - shift[i]))
        elif self.terms.rests is None:
            scores.load(lambda i, j: fast.exp2((scores[i, j] - shift[i]) * log2_e))
        else:
            rest, zero = of_rows(self.terms.rests), self._number(0)
            # A score under a vast bias may round up here, where it rounded down in the LSE.
            scores.load(lambda i, j: fast.exp2(tirx.min(scores[i, j] - shift[i] - rest[i], zero) * log2_e))
