"""What happens to a block's scores between the product and the softmax."""

import math
from collections.abc import Callable
from typing import Protocol

from tvm import tirx

from tvm_tile import ir
from tvm_tile import tile as tt
from tvm_tile.ir import Buffer, Expr
from tvm_tile.schedules.common import operands as op
from tvm_tile.tile import fast
from tvm_tile.tile.primitives import accumulator_dtype
from tvm_tile.tile.reduce_range import strides_of

from .key_ranges import Keys
from .plan import AttentionPlan
from .problem import Problem
from .softmax import LOG2_E, can_fold

QUICK_CAP = 256
"""Up to this softcap, a tanh that errs by 2^-22 moves a weight by far less than rounding it to 16 bits."""


Entries = Callable[[Expr, Expr], Expr]


class Matrix(Protocol):
    """Scores by row and key, however their tile lies."""

    def __getitem__(self, position: tuple[Expr, Expr], /) -> Expr: ...

    def load(self, entries: Entries, /) -> None: ...


def _with_every_key(mask: Buffer, keys: Expr) -> Buffer:
    """A mask as four axes, of which the last has an entry for each key even if the array has one for all."""
    shape, strides = [1, 1, 1, 1, *mask.shape][-4:], [0, 0, 0, 0, *strides_of(mask)][-4:]
    stride = tirx.Select(ir.i32(shape[3]) < keys, ir.i64(0), ir.i64(strides[3]))
    return op.view(mask, [*shape[:3], keys], [*strides[:3], stride])


class Scores:
    def __init__(
        self, problem: Problem, plan: AttentionPlan, is_mapped: bool, is_online: bool = False
    ) -> None:
        """Make it outside `tt.grid`. With `is_mapped`, a block map knows where the mask drops nothing.

        `is_online` says that they go to an `OnlineSoftmax`, which loses no accuracy by a folded scale.
        """
        self.problem, self.dtype = problem, accumulator_dtype(ir.dtype_of(problem.Q))
        is_short = self.dtype != ir.dtype_of(problem.Q)
        self._is_quick = is_short and problem.call.softcap is not None and problem.call.softcap <= QUICK_CAP
        self.masks_edges = is_mapped and not problem.is_additive
        self._staged = None
        if problem.mask is not None and plan.staged and not (plan.packed or self.masks_edges):
            self._staged = _with_every_key(problem.mask, problem.sizes.keys)
        self.folded: float | None = None
        """A factor that is left for the softmax to apply."""
        if (is_short or is_online) and not problem.is_additive and problem.score_mod is None:
            if self._is_quick:
                self.folded = 1.0
            elif problem.call.softcap is None and can_fold(problem.scale):
                self.folded = problem.scale
        only_the_end = problem.sizes.reach == (None, None) and problem.mask_mod is None and not is_mapped
        is_changed = self.folded is None or problem.mask is not None
        self._drops_without_branch = plan.trims and only_the_end and is_changed
        """Whether one pass can change the scores, drop those past the last key and find their maximum."""

    def _number(self, value: Expr) -> Expr:
        return ir.cast(self.dtype, value)

    def _scaled(self, product: Expr) -> Expr:
        scale, cap = self.problem.scale, self.problem.call.softcap
        if cap is None:
            return product * self._number(scale)
        if not self._is_quick:
            return self._number(cap) * tirx.tanh(product * self._number(scale / cap))
        growth = fast.exp2(product * self._number(scale * (2 * LOG2_E / cap)))
        return self._number(cap) - self._number(2 * cap) * fast.reciprocal(growth + self._number(1))

    def mask_block(self, keys: Keys, first: Expr) -> Entries:
        """The mask's entries for the keys from `first` on."""
        if self._staged is None:
            return lambda i, j: self.problem.mask_entry(*keys.position(i, first + j))
        *position, _ = keys.position(0, first)
        *extents, _ = map(ir.i32, self._staged.shape)
        origin = [tirx.min(index, extent - 1) for index, extent in zip(position, extents, strict=True)]
        block = tt.Staged(
            tt.Strided(self._staged, [*origin, first], (keys.rows.count, keys.size)), name="mask"
        )
        return lambda i, j: block[tirx.min(ir.u32(i), ir.u32(extents[2] - 1)), j]

    def adjust(self, scores: Matrix, keys: Keys, first: Expr, mask: Entries, is_edge: Expr) -> None:
        """Turn the products for the keys from `first` on into scores, with -inf for a dropped key."""
        self.scale(scores)
        self.modify(scores, keys, first, mask)
        if self._drops_without_branch:
            dropped = self._number(-math.inf)
            scores.load(lambda i, j: tirx.Select(j < keys.end - first, scores[i, j], dropped))
        else:
            self.drop(scores, is_edge, lambda i, j: keys.keeps(i, first, j, self.masks_edges))

    def scale(self, scores: Matrix) -> None:
        """Apply the scale, unless it is folded, and the cap."""
        if self.folded is None or self.problem.call.softcap is not None:
            scores.load(lambda i, j: self._scaled(scores[i, j]))

    def modify(self, scores: Matrix, keys: Keys, first: Expr, mask: Entries) -> None:
        """Apply score_mod, and the mask unless it is left for the edges."""
        problem, dropped = self.problem, self._number(-math.inf)

        def masked(i: Expr, j: Expr) -> Expr:
            entry, score = mask(i, j), scores[i, j]
            if problem.is_additive:
                score += self._number(entry)
            return tirx.Select(ir.cast("bool", problem.mask_keeps(entry)), score, dropped)

        if problem.score_mod is not None:
            scores.load(lambda i, j: keys.modified(scores[i, j], i, first, j))
        if problem.mask is not None and not self.masks_edges:
            scores.load(masked)

    def drop(self, scores: Matrix, is_edge: Expr, keeps: Entries) -> None:
        with ir.builder.If(is_edge), ir.builder.Then():
            scores.load(lambda i, j: tirx.Select(keeps(i, j), scores[i, j], self._number(-math.inf)))
