"""The gradients of softmax and the norms. A norm's statistics are computed again from X.

With `n` the normalised row and `g = dY * weight`, dX follows from the row sums of `g * n` and of `g`.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from math import prod
from typing import Any

from tvm import tirx

from tvm_tile import ir
from tvm_tile import tile as tt
from tvm_tile.ir import Buffer, Expr
from tvm_tile.schedules import ieee
from tvm_tile.schedules.common import operands as op
from tvm_tile.schedules.common.devices import multiprocessors
from tvm_tile.schedules.reduce.kernel import Block, Fold, reduce_grid, without
from tvm_tile.schedules.reduce.plan import RowPlan

from .normalise import Kind, LayerNorm, Rows, RowTiles, Softmax

_THREADS_PER_SM = 512
"""As many as fit when each may take 128 registers."""
_CPU_PARTS, _CPU_LEAST_GROUPS = 64, 8


@dataclass(frozen=True)
class Backward:
    """`x` is a norm's input, or a softmax's output. The weight has its shape, as a view that repeats it."""

    kind: Kind
    x: Buffer
    dy: Buffer
    dx: Buffer
    axis: int
    plan: RowPlan
    weight: Buffer | None = None
    dweight: Buffer | None = None
    dbias: Buffer | None = None

    @property
    def tiles(self) -> RowTiles:
        return RowTiles(self.kind, self.x, self.axis, self.plan)

    @property
    def name(self) -> str:
        return f"{self.tiles.name}_backward"

    def describe(self, target: Any) -> None:
        """Rows that a block holds are read once. Longer ones take two more passes, for their sums."""
        totals = self._totals() if self.plan.split else None
        columns = {name: x for name, x in (("weight", self.dweight), ("bias", self.dbias)) if x is not None}
        if not columns:
            with reduce_grid(self.x, self.axis, self.plan, self.tiles.chunks, self.name) as block:
                self._rows(block, totals, {})
            return
        # Each block sums the rows that it meets, and the blocks' sums are added in a fixed order.
        tiles, dtype, parts = self.tiles, self.kind.dtype, self._parts(target)
        shape = [parts * self.plan.outputs, tiles.length]
        workspaces = {name: op.workspace(f"partial_{name}", shape, dtype) for name in columns}
        with tt.grid(parts, tiles.chunks, engine=self.plan.engine, name=self.name) as (part, chunk):
            own = Block(self.plan, 1, [part * self.plan.outputs], chunk)
            windows = {name: tiles.window(own, each) for name, each in workspaces.items()}
            sums = {name: tt.BounceTile(each.shape, dtype=dtype) for name, each in windows.items()}
            with self._share(part, parts, chunk) as block:
                self._rows(block, totals, sums)
            for name, window in windows.items():
                sums[name].store(window)
        _sum_of(len(columns), dtype).merge_parts(
            list(workspaces.values()), list(columns.values()), self.plan.engine, _as_it_is, is_long=False
        )

    def _rows(
        self, block: Block, totals: tuple[Sequence[Buffer], ...] | None, columns: dict[str, tt.BounceTile]
    ) -> None:
        """Store a block's part of dX, and add its terms to the sums of the `columns`."""
        tiles = self.tiles
        n, g, scale = self._load(block, None if totals is None else totals[0])
        if "weight" in columns:
            # Without an eps, the rows past the end normalise to NaN.
            rows, total = ir.i32(self.x.shape[-2]) - block.first[-1], columns["weight"]
            total.load(lambda i, j: tirx.Select(i < rows, total[i, j] + g[i, j] * n[i, j], total[i, j]))
        if "bias" in columns:
            columns["bias"].load(lambda i, j: columns["bias"][i, j] + g[i, j])
        self._weigh(block, g)
        if totals is None:
            sums = self._sums(n, g, tiles.length)
        else:
            sums = [tt.RowWise(block.results(each)) for each in totals[1]]
        g.load(self._gradient(n, g, scale, sums))
        g.store(tiles.window(block, self.dx))

    def _load(
        self, block: Block, statistics: Sequence[Buffer] | None
    ) -> tuple[tt.BounceTile, tt.BounceTile, tt.RowWise | None]:
        """The normalised rows, dY, and the factors by which a norm scaled them."""
        tiles, dtype = self.tiles, self.kind.dtype
        n = tt.BounceTile(tiles.window(block, self.x), dtype=dtype, name="row")
        g = tt.BounceTile(tiles.window(block, self.dy), dtype=dtype, name="gradient")
        return n, g, tiles.normalise(block, n, statistics) if self._is_norm else None

    @property
    def _is_norm(self) -> bool:
        return not isinstance(self.kind, Softmax)

    def _weigh(self, block: Block, g: tt.BounceTile) -> None:
        if self.weight is not None:
            weight = tt.Tile(self.tiles.window(block, self.weight), dtype=self.kind.dtype)
            g.load(lambda i, j: g[i, j] * weight[i, j])

    @property
    def _sum_count(self) -> int:
        """Only a row that is centred needs the sum of `g`."""
        return 2 if isinstance(self.kind, LayerNorm) else 1

    def _sums(self, n: tt.BounceTile, g: tt.BounceTile, count: Expr) -> Rows:
        terms = [tt.BounceTile(n.shape, lambda i, j: g[i, j] * n[i, j]), g][: self._sum_count]
        sums = [tt.RowWise(n.shape[0], dtype=self.kind.dtype) for _ in terms]
        tt.reduce_rows(sums, terms, _add, count)
        return sums

    def _gradient(
        self, n: tt.BounceTile, g: tt.BounceTile, scale: tt.RowWise | None, sums: Rows
    ) -> Callable[[Expr, Expr], Expr]:
        if scale is None:
            return lambda i, j: n[i, j] * (g[i, j] - sums[0][i])
        means = [_divided(each, self.tiles.length) for each in sums]
        if isinstance(self.kind, LayerNorm):
            return lambda i, j: scale[i] * (g[i, j] - means[1][i] - n[i, j] * means[0][i])
        return lambda i, j: scale[i] * (g[i, j] - n[i, j] * means[0][i])

    def _totals(self) -> tuple[Sequence[Buffer], Sequence[Buffer]]:
        """The statistics and the sums of rows that no block holds."""
        tiles, fold = self.tiles, _sum_of(self._sum_count, self.kind.dtype)
        statistics = tiles.summaries() if self._is_norm else []
        kept = without(list(self.x.shape), self.axis)
        partial, sums = fold.workspaces("partial_sum", [tiles.chunks, *kept]), fold.workspaces("sum", kept)
        with reduce_grid(self.x, self.axis, self.plan, tiles.chunks, f"{self.name}_sums") as block:
            n, g, _ = self._load(block, statistics)
            self._weigh(block, g)
            for rows, buffer in zip(self._sums(n, g, tiles.held(block)), partial, strict=True):
                rows.store(block.results(buffer, block.part))
        fold.merge_parts(partial, sums, self.plan.engine, _as_it_is, is_long=False)
        return statistics, sums

    @property
    def _groups(self) -> list[Expr]:
        """How many blocks' worth of rows lie along each of X's other axes."""
        *others, across = (ir.i32(extent) for extent in list(self.x.shape)[:-1])
        return [*others, op.ceildiv(across, self.plan.outputs)]

    def _parts(self, target: Any) -> Expr:
        """Enough blocks to fill the device. Each more adds its rows to the workspace."""
        plan, groups = self.plan, prod(self._groups)
        if plan.engine == "cpu":
            return op.parts_to_fill(_CPU_PARTS, self.tiles.chunks, groups, _CPU_LEAST_GROUPS)
        wanted = multiprocessors(target) * _THREADS_PER_SM // (plan.outputs * plan.threads)
        return op.parts_to_fill(wanted, self.tiles.chunks, groups, 1)

    @contextmanager
    def _share(self, part: Expr, parts: Expr, chunk: Expr) -> Iterator[Block]:
        """A loop over one of `parts` runs of the groups of rows. Their lengths differ by at most one."""
        extents = self._groups
        each, extra = prod(extents) // parts, prod(extents) % parts
        first = tt.scalar(part * each + tirx.min(part, extra), "first_group")
        with ir.builder.serial(each + ir.i32(part < extra)) as turn:
            rest = first + turn
            inner: list[Expr] = []
            for extent in reversed(extents[1:]):
                inner.insert(0, rest % extent)
                rest = rest // extent
            *outer, group = rest, *inner
            yield Block(self.plan, self.axis, [*outer, group * self.plan.outputs], chunk)


def _add(a: Sequence[Expr], b: Sequence[Expr]) -> list[Expr]:
    return list(map(ieee.add, a, b))


def _sum_of(count: int, dtype: str) -> Fold:
    return Fold.of_states([ir.cast(dtype, 0) for _ in range(count)], _add)


def _as_it_is(state: Sequence[Expr], index: Sequence[Expr]) -> Sequence[Expr]:
    return state


def _divided(rows: tt.RowWise, count: Expr) -> tt.RowWise:
    return tt.RowWise(rows.shape[0], lambda i: ieee.divide(rows[i], count))
