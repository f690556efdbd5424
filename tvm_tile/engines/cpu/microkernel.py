"""The CPU's product intrinsic: loops of microkernels, each with its sums in vector registers."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

from tvm import s_tir, tirx

from tvm_tile import ir
from tvm_tile.engines.intrinsics import Product, intrinsic
from tvm_tile.ir import Buffer, Code, Expr, Stmt
from tvm_tile.ops import OpDef
from tvm_tile.tile.blocks import product_block
from tvm_tile.tile.primitives import pure

from .isa import Isa
from .llvm import add_pair_products, add_quad_products, rolled
from .vector.vectors import bind, broadcast, halves, lanes_of, vector_type

# These stand for what is known only once the tiles have their addresses. Positions count cells.
READ = pure("tt.cpu_read", "The cells of a tile that start at a position.").arg("position").op()
WRITE = OpDef("tt.cpu_write", "Set the cells that start at a position.").arg("position").arg("cells").op()
PREFETCH = (
    OpDef("tt.cpu_prefetch", "Fetch a position of a tile, if it may be far from the core.")
    .arg("position")
    .op()
)
LIVE = (
    pure("tt.cpu_live", "How many cells along an axis of a tile can change the kernel's results.")
    .arg("position")
    .arg("axis")
    .op()
)

_PART = 256
"""So many steps are summed apart, since each addition to a large total would round coarsely."""
OFFSETS = 0x80808080
"""Flipping these bits adds 128 to each of four signed bytes, which makes them unsigned."""

Factor = Callable[[Expr, Expr], Expr]
"""A vector, from its row or column in a register tile, and the step."""


def _add(position: Expr, value: Expr) -> Expr:
    return ir.Call(WRITE, [position, ir.Call(READ, [position], ret_ty=value.ty) + value], ret_ty="void")


def _prefetch(position: Expr) -> Expr:
    return ir.Call(PREFETCH, [position], ret_ty="void")


def panel_vectors(isa: Isa, vectors: int) -> int:
    """How many vectors wide a register tile is, in a product that is `vectors` wide."""
    return min(isa.registers // 8, 1 << vectors.bit_length() - 1)


def _strips(count: Expr, sizes: Sequence[int], body: Callable[[Expr, int], Code]) -> Code:
    """Cover `count` with strips of each size in turn, by `body(start, size)`."""
    code: list[Code] = []
    done = ir.i32(0)
    for size in dict.fromkeys(sizes):
        strips = tirx.truncdiv(count - done, size)

        def strip(n: Expr, done: Expr = done, size: int = size) -> Code:
            return body(done + n * size, size)

        code.append(rolled(strips, strip, "strip"))
        done = done + strips * size
    return code


def _cut(start: Expr, count: Expr, most: int, body: Callable[[Expr, Expr], Code]) -> Code:
    """`body(start, count)` for the pieces of a range, each `most` long but for the last."""
    pieces = tirx.truncdiv(count + (most - 1), most)
    return rolled(pieces, lambda n: body(start + n * most, tirx.min(count - n * most, most)), "piece")


@dataclass(frozen=True)
class Microkernel:
    """One product. Its "wide" operand shares the result's vector `axis`, and the other is "narrow"."""

    product: Product
    isa: Isa
    axis: int
    lanes: int
    along_depth: bool
    """Whether vectors run along the depth, as suits a few narrow lines and a wide operand in that order."""
    per_cell: int
    """How many elements along the depth share a cell."""
    streamed_lines: int
    """If not 0, the wide operand is read from its array, this many lines side by side."""

    def intrinsic(self) -> str:
        """Register it, and give its name."""
        product = self.product
        form = "dots" if self.along_depth else "outer"
        if self.streamed_lines:
            form += f"_streams{self.streamed_lines}"
        form += {1: "", 2: "_pairs", 4: "_quads"}[self.per_cell]
        dtypes = "_".join(dict.fromkeys(product.dtypes[1:]))
        order = "".join("t" if each else "n" for each in (product.transpose_a, product.transpose_b))
        shape = f"{product.m}x{product.n}x{product.k}"
        name = f"cpu_{self.isa.name}_{form}_axis{self.axis}x{self.lanes}_{shape}_{dtypes}_{order}"

        def meaning(c: Buffer, a: Buffer, b: Buffer) -> Stmt:
            return _without_unit_axes(product_block(c, a, b, product.transpose_a, product.transpose_b))

        tiles = zip("cab", product.shapes, product.dtypes, strict=True)
        pieces = {tile: (shape, dtype, "local") for tile, shape, dtype in tiles}
        return intrinsic(name, pieces, meaning, lambda *cab: _Code(self, *cab).product())


def _without_unit_axes(nest: Stmt) -> Stmt:
    """`tensorize` takes the axes of length 1 out of a block before it compares it with an intrinsic's."""
    (realize,) = ir.collect(nest, s_tir.SBlockRealize)
    block = realize.block
    kept = [
        pair for pair in zip(block.iter_vars, realize.iter_values, strict=True) if int(pair[0].dom.extent) > 1
    ]
    zeros = {axis.var: ir.i32(0) for axis in block.iter_vars if int(axis.dom.extent) == 1}
    reads, writes, body = (ir.substitute(part, zeros) for part in (block.reads, block.writes, block.body))
    leaf = s_tir.SBlock([axis for axis, _ in kept], reads, writes, block.name_hint, body)
    return ir.rewrite(
        nest, s_tir.SBlockRealize, lambda _: s_tir.SBlockRealize([x for _, x in kept], True, leaf)
    )


class _Code:
    def __init__(self, kernel: Microkernel, c: Buffer, a: Buffer, b: Buffer) -> None:
        self.kernel, self.lanes, self.c, self.dtype = kernel, kernel.lanes, c, ir.dtype_of(c)
        operands = [(a, int(not kernel.product.transpose_a)), (b, int(kernel.product.transpose_b))]
        self.narrow, self.wide = operands if kernel.axis else operands[::-1]
        self.depth = self._live(*self.narrow)
        self.cell_type = "uint32" if kernel.per_cell > 1 else self.dtype

    def _live(self, tile: Buffer, axis: int) -> Expr:
        return ir.Call(LIVE, [tile[0, 0], ir.i32(axis)], ret_ty="int32")

    def _read(self, operand: tuple[Buffer, int], line: Expr, k: Expr, lanes: int) -> Expr:
        return ir.Call(READ, [self._at(operand, line, k)], ret_ty=vector_type(self.cell_type, lanes))

    def _at(self, operand: tuple[Buffer, int], line: Expr, k: Expr) -> Expr:
        tile, depth_axis = operand
        return tile[line, k] if depth_axis else tile[k, line]

    def _result(self, narrow: Expr, wide: Expr) -> Expr:
        return self.c[narrow, wide] if self.kernel.axis else self.c[wide, narrow]

    def _multiply_add(self, total: Expr, a: Expr, b: Expr) -> Expr:
        add = {2: add_pair_products, 4: add_quad_products}.get(self.kernel.per_cell)
        return add(total, a, b) if add else a * b + total

    def product(self) -> Code:
        kernel, axis = self.kernel, self.kernel.axis
        lines, length = (int(self.c.shape[n]) for n in (1 - axis, axis))
        live_lines, live_length = self._live(self.c, 1 - axis), self._live(self.c, axis)
        if kernel.along_depth:
            width = min(length, kernel.isa.registers // 8, kernel.streamed_lines or length)
            return _strips(live_length, (width, 1), lambda j, w: self._dots(lines, j, w))
        width = panel_vectors(kernel.isa, length // self.lanes)
        widths, vectors = (width, min(width, 2), 1), tirx.truncdiv(live_length + (self.lanes - 1), self.lanes)
        if kernel.streamed_lines:
            return self._streamed(lines, length // self.lanes, vectors, widths)

        before, excess = self._excess(length, vectors, widths) if kernel.per_cell == 4 else (None, None)

        # A strip of the narrow operand stays in the L1 cache, while the wide one's panels go past.
        def strip(line: Expr, height: int) -> Code:
            return _strips(vectors, widths, partial(self._packed, line, height, excess))

        height = min(lines, 8, kernel.isa.registers * 3 // 4 // width)
        return before, _strips(live_lines, (height, min(height, 2), 1), strip)

    def _sums(
        self,
        shape: tuple[int, int],
        steps: Expr,
        narrow: Factor,
        wide: Factor,
        keep_sum: Callable[[Expr, Expr, Expr], Code],
        meanwhile: Callable[[Expr], Code] = lambda _: None,
    ) -> Code:
        """A tile of vectors sums `narrow(row, step) * wide(column, step)`, and `keep_sum` takes each sum."""
        height, width = shape
        sums = ir.buffer("sums", (height * width,), vector_type(self.dtype, self.lanes))
        row = ir.buffer("row", (width,), vector_type(self.cell_type, self.lanes))

        def each(body: Callable[[Expr, Expr, Expr], Code]) -> Code:
            return ir.unrolled(
                height, lambda i: ir.unrolled(width, lambda j: body(i, j, sums[i * width + j]))
            )

        def step(k: Expr) -> Code:
            return (
                meanwhile(k),
                ir.unrolled(width, lambda j: ir.assign(row[j], wide(j, k))),
                each(lambda i, j, total: ir.assign(total, self._multiply_add(total, narrow(i, k), row[j]))),
            )

        # Each product starts from zero and is added at the end, which keeps rounding errors small.
        zero = broadcast(ir.cast(self.dtype, 0), self.lanes)
        start = each(lambda i, j, total: ir.assign(total, zero))
        return tirx.AllocBuffer(sums), tirx.AllocBuffer(row), start, rolled(steps, step, "k"), each(keep_sum)

    def _factors(self, line: Expr, first: Expr, start: Expr) -> tuple[Factor, Factor]:
        """For outer products: a narrow element in every lane, and the wide vectors from the `first` on."""
        return (
            lambda i, k: broadcast(self._read(self.narrow, line + i, start + k, 1), self.lanes),
            lambda j, k: self._read(self.wide, (first + j) * self.lanes, start + k, self.lanes),
        )

    def _excess(self, length: int, vectors: Expr, widths: Sequence[int]) -> tuple[Code, Buffer]:
        """What the narrow operand's offsets add to each sum, which is the product of a line of zeros."""
        excess = ir.buffer("excess", (length // self.lanes,), vector_type(self.dtype, self.lanes))
        zeros = broadcast(ir.u32(OFFSETS), self.lanes)

        def find(first: Expr, width: int) -> Code:
            def keep(_: Expr, j: Expr, total: Expr) -> Code:
                return ir.assign(excess[first + j], total)

            _, wide = self._factors(0, first, ir.i32(0))
            return self._sums((1, width), self.depth, lambda *_: zeros, wide, keep)

        return [tirx.AllocBuffer(excess), _strips(vectors, widths, find)], excess

    def _packed(self, line: Expr, height: int, excess: Buffer | None, first: Expr, width: int) -> Code:
        def result(i: Expr, j: Expr) -> Expr:
            return self._result(line + i, (first + j) * self.lanes)

        def part(start: Expr, steps: Expr) -> Code:
            return self._sums(
                (height, width),
                steps,
                *self._factors(line, first, start),
                lambda i, j, total: _add(
                    result(i, j), total if excess is None else total - excess[first + j]
                ),
                # A little of the next strip at each step, since the hardware would not foresee its lines.
                lambda k: _prefetch(self._at(self.narrow, line + height + (k & 7), start + k)),
            )

        results_ahead = ir.unrolled(height, lambda i: ir.unrolled(width, lambda j: _prefetch(result(i, j))))
        zero, is_deep = ir.i32(0), self.kernel.product.k > _PART and excess is None
        return results_ahead, _cut(zero, self.depth, _PART, part) if is_deep else part(zero, self.depth)

    def _streamed(self, height: int, length: int, vectors: Expr, widths: Sequence[int]) -> Code:
        """Read the wide operand a band of lines at a time, each from start to end."""
        kept = ir.buffer("partial", (height * length,), vector_type(self.dtype, self.lanes))

        def each(body: Callable[[Expr, Expr, Expr], Code]) -> Code:
            return ir.unrolled(
                height, lambda i: rolled(vectors, lambda v: body(i, v, kept[i * length + v]), "v")
            )

        def band(start: Expr, steps: Expr) -> Code:
            def piece(first: Expr, width: int) -> Code:
                def keep(i: Expr, j: Expr, total: Expr) -> Code:
                    cell = kept[i * length + first + j]
                    return ir.assign(cell, cell + total)

                return self._sums((height, width), steps, *self._factors(ir.i32(0), first, start), keep)

            return _strips(vectors, widths, piece)

        def part(start: Expr, steps: Expr) -> Code:
            return (
                each(lambda i, v, cell: ir.assign(cell, broadcast(ir.cast(self.dtype, 0), self.lanes))),
                _cut(start, steps, self.kernel.streamed_lines, band),
                each(lambda i, v, cell: _add(self._result(i, v * self.lanes), cell)),
            )

        return tirx.AllocBuffer(kept), _cut(ir.i32(0), self.depth, _PART, part)

    def _dots(self, height: int, first: Expr, width: int) -> Code:
        """Dot products of every narrow line with a few wide ones."""

        def keep_sum(i: Expr, j: Expr, total: Expr) -> Code:
            code: list[Code] = []
            while lanes_of(total) > 1:
                low, high = halves(total)
                total = bind(code, low + high)
            return code, _add(self._result(i, first + j), total)

        return self._sums(
            (height, width),
            tirx.truncdiv(self.depth + (self.lanes - 1), self.lanes),
            lambda i, n: self._read(self.narrow, i, n * self.lanes, self.lanes),
            lambda j, n: self._read(self.wide, first + j, n * self.lanes, self.lanes),
            keep_sum,
        )
