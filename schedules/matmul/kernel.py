"""The matrix product: one description for every engine, every dtype and every kind of operand."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from math import prod
from typing import Any, Protocol

from tvm import tirx

from tvm_tile import ir
from tvm_tile import tile as tt
from tvm_tile.ir import Buffer, Expr
from tvm_tile.schedules.common import operands as op
from tvm_tile.schedules.common.scalars import in_groups
from tvm_tile.schedules.matmul_plan import MatmulPlan
from tvm_tile.tile.primitives import Precision, accumulator_dtype

from .epilogue import Epilogue, is_matrix

GROUP_ROWS = 2048
"""Blocks sweep the columns of this many rows before moving on, so a wave shares its operands in L2."""

Corner = tuple[Expr, Expr]
Shape = tuple[int, ...]


@dataclass(frozen=True)
class Matrices:
    """The last two axes of a buffer, or their transpose. Its other axes broadcast to `batch`."""

    buffer: Buffer
    transposed: bool
    batch: Sequence[Expr]

    @property
    def dtype(self) -> str:
        return ir.dtype_of(self.buffer)

    @property
    def T(self) -> "Matrices":
        return replace(self, transposed=not self.transposed)

    @property
    def shape(self) -> list[Expr]:
        rows, columns = map(ir.i32, list(self.buffer.shape)[-2:])
        return [columns, rows] if self.transposed else [rows, columns]

    def position(self, outer: Sequence[Expr], row: Expr, column: Expr) -> list[Expr]:
        """Where an element lies in the buffer."""
        return [*outer, column, row] if self.transposed else [*outer, row, column]

    def window(self, outer: Sequence[Expr], corner: Corner, shape: Shape) -> tt.Strided:
        leading = op.broadcast_index(list(self.buffer.shape)[:-2], outer, self.batch)
        if self.transposed:
            return tt.Strided(self.buffer, (*leading, *corner[::-1]), shape[::-1]).T
        return tt.Strided(self.buffer, (*leading, *corner), shape)

    def query(self, outer: Sequence[Expr], corner: Corner, shape: Shape) -> tt.Query:
        return tt.Query(self.window(outer, corner, shape), name="a")

    def right_operand(self, outer: Sequence[Expr], corner: Corner, shape: Shape) -> tt.Value:
        return tt.Value(self.window(outer, corner, shape), name="b")


@dataclass(frozen=True)
class Implicit:
    """Matrices that are computed as they are loaded: cast, dequantised, padded or gathered."""

    element: Callable[[Sequence[Expr]], Expr]
    """Of the batch's coordinates, a row and a column."""
    shape: Sequence[Expr]
    dtype: str
    transposed: bool
    """Whether neighbouring rows, and not columns, read neighbouring memory."""

    @property
    def T(self) -> "Implicit":
        def element(index: Sequence[Expr]) -> Expr:
            return self.element([*index[:-2], index[-1], index[-2]])

        return Implicit(element, self.shape[::-1], self.dtype, not self.transposed)

    def query(self, outer: Sequence[Expr], corner: Corner, shape: Shape) -> tt.Query:
        return tt.Query(shape, self._source(outer, corner), name="a")

    def right_operand(self, outer: Sequence[Expr], corner: Corner, shape: Shape) -> tt.Key | tt.Value:
        if self.transposed:
            return tt.Key(shape[::-1], self.T._source(outer, corner[::-1]), name="b")
        return tt.Value(shape, self._source(outer, corner), name="b")

    def _source(self, outer: Sequence[Expr], corner: Corner) -> Callable[[Expr, Expr], Expr]:
        def source(i: Expr, j: Expr) -> Expr:
            is_inside = tirx.all(i < self.shape[0] - corner[0], j < self.shape[1] - corner[1])
            value = self.element([*outer, corner[0] + i, corner[1] + j])
            return tirx.if_then_else(is_inside, value, ir.cast(self.dtype, 0))

        return source


class Left(Protocol):
    """A left operand: `Matrices`, `Implicit` ones, or weights that are unpacked on the way."""

    def query(self, outer: Sequence[Expr], corner: Corner, shape: Shape) -> tt.Query: ...


class Right(Protocol):
    @property
    def dtype(self) -> str: ...

    def right_operand(self, outer: Sequence[Expr], corner: Corner, shape: Shape) -> tt.Key | tt.Value: ...


@dataclass(frozen=True)
class Product:
    """`c = a @ b` over a depth of `k`, cut into the plan's tiles. A cluster takes neighbouring tiles."""

    a: Left
    b: Right
    c: Matrices
    """If it is transposed, so is the caller's product, and the plan's columns run along M."""
    k: Expr
    plan: MatmulPlan
    precision: Precision

    @property
    def steps(self) -> Expr:
        return op.ceildiv(self.k, self.plan.depth)

    @property
    def sum_dtype(self) -> str:
        return accumulator_dtype(self.b.dtype)

    @property
    def is_roomy(self) -> bool:
        """Whether a thread's sums leave it half as many registers again."""
        plan, warps = self.plan, prod(self.plan.warps)
        most = 80 if warps > 8 or plan.pingpong or self.c.transposed else 112
        return plan.sums_per_thread <= most

    @property
    def clusters(self) -> tuple[Expr, Expr]:
        """How many clusters cover the rows of one matrix, and how many its columns."""
        (rows, columns), (height, width) = self.c.shape, self.plan.cluster_shape
        return op.ceildiv(rows, height), op.ceildiv(columns, width)

    def grid(self, *extents: Expr) -> Any:
        """A kernel with these axes, and a last one for the blocks of a cluster."""
        plan = self.plan
        return tt.grid(
            *extents,
            plan.cluster,
            engine=plan.engine,
            warps=plan.warps,
            blocks=plan.blocks,
            cluster=plan.cluster,
            pingpong=plan.pingpong,
            stmatrix=plan.stmatrix,
            unpack_ahead=plan.unpack_ahead,
            launch_dependents=plan.launch_dependents,
            precision=self.precision,
            name="matmul",
        )

    def corner(self, index: Expr, rank: Expr) -> Corner:
        """Where a block's tile starts, in the `index`th cluster of a matrix."""
        plan = self.plan
        (rows, columns), (height, width) = self.clusters, plan.cluster_shape
        if self.c.transposed and not plan.across:
            column, row = in_groups(index, columns, rows, max(1, GROUP_ROWS // width))
        else:
            row, column = in_groups(index, rows, columns, max(1, GROUP_ROWS // height))
        if plan.across:
            return row * plan.rows, (column * plan.cluster + rank) * plan.columns
        return (row * plan.cluster + rank) * plan.rows, column * plan.columns

    def sums(self, outer: Sequence[Expr], corner: Corner, first: Expr, stop: Expr) -> tt.Tile:
        """A tile of the product, over the steps from `first` to `stop`."""
        plan, (row, column) = self.plan, corner
        total = tt.Tile((plan.rows, plan.columns), dtype=self.sum_dtype, name="total")
        with tt.pipeline(first, stop, stages=plan.stages) as step:
            left = self.a.query(outer, (row, step * plan.depth), (plan.rows, plan.depth))
            right = self.b.right_operand(outer, (step * plan.depth, column), (plan.depth, plan.columns))
            total.add_product(left, right)
        return total


def whole_tiles(product: Product, epilogue: Epilogue) -> None:
    """`c = epilogue(a @ b)`, in which each block sums over all of K."""
    c = product.c
    with product.grid(*c.batch, prod(product.clusters)) as (*outer, index, rank):
        corner = product.corner(index, rank)
        store(product.sums(outer, corner, 0, product.steps), c, outer, corner, epilogue, product.is_roomy)


def store(
    total: tt.Tile,
    c: Matrices,
    outer: Sequence[Expr],
    corner: Corner,
    epilogue: Epilogue,
    is_roomy: bool = True,
) -> None:
    """Write the epilogue of a tile of sums to `c`. If `is_roomy`, registers are left for one more tile."""

    def position(i: Expr, j: Expr) -> list[Expr]:
        return c.position(outer, corner[0] + i, corner[1] + j)

    def reader(array: Buffer, may_hold: bool) -> Callable[[Expr, Expr], Expr]:
        if not is_matrix(array):
            return lambda i, j: epilogue.element(array, position(i, j))
        window = replace(c, buffer=array).window(outer, corner, total.shape)
        # A tile loads in vectors, but only one of 16 bits fits the registers beside the sums.
        if not (may_hold and ir.itemsize(window.dtype) == 2):
            return window.element
        held = tt.Tile(window, name="operand")
        return lambda i, j: held[i, j]

    bias = reader(epilogue.bias, is_roomy) if epilogue.has_matrix_bias else None

    def affine(i: Expr, j: Expr) -> Expr:
        return epilogue.affine(total[i, j], position(i, j), None if bias is None else bias(i, j))

    destination = c.window(outer, corner, total.shape)
    if not epilogue.joins:
        result = tt.Tile(total.shape, affine, name="result") if epilogue.is_affine else total
        result.store(destination, lambda i, j: epilogue.activate(result[i, j]))
        return
    # In a step of its own, the bias is done with before the other arrays take registers.
    activated = tt.Tile(total.shape, lambda i, j: epilogue.activate(affine(i, j)), name="activated")
    matrices = list(filter(is_matrix, epilogue.joins))
    readers = {
        each: reader(each, is_roomy and bias is None and len(matrices) == 1) for each in epilogue.joins
    }

    def joined(i: Expr, j: Expr) -> Expr:
        return epilogue.join(activated[i, j], lambda array: readers[array](i, j))

    tt.Tile(total.shape, joined, name="result").store(destination)
