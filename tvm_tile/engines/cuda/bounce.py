"""Keep a WMMA accumulator's two copies in step, copying only when the one that a step needs is stale."""

from dataclasses import replace
from functools import partial
from itertools import permutations
from typing import Any

from tvm import tirx

from tvm_tile import ir
from tvm_tile.ir import Buffer, Expr, Stmt
from tvm_tile.kernel.tree import Assign, Branch, Kernel, Loop, Node, Primitive, primitives_in, with_bodies
from tvm_tile.ops import OpDef, arguments, call
from tvm_tile.tile import primitives
from tvm_tile.tile.blocks import load_block, shape_of
from tvm_tile.tile.keys import EXPAND, TRUSTED

BOUNCE = (
    OpDef("tt.bounce", "Copy between an accumulator's fragments and its registers.")
    .arg("target", "buffer")
    .arg("source", "buffer")
    .set_attr(EXPAND, lambda args: load_block(args.target, lambda i, j: args.source[i, j]))
    .set_attr(TRUSTED, True)
    .op()
)
SCALE_ROWS = (
    OpDef("tt.scale_rows", "Multiply each row of an accumulator by its own factor, in fragments.")
    .arg("c", "buffer")
    .arg("factors", "buffer")
    .set_attr(EXPAND, lambda args: scale_block(args.c, args.factors))
    .set_attr(TRUSTED, True)
    .op()
)
LOADS = (primitives.LOAD, primitives.DECLARE["Tile"], primitives.DECLARE["BounceTile"])


def scale_block(c: Buffer, factors: Buffer) -> Stmt:
    return load_block(c, lambda i, j: c[i, j] * factors[i])


def is_constant_fill(value: Any) -> bool:
    is_fill = ir.is_call(value, primitives.FILLED) and isinstance(value.args[0], tirx.IntImm | tirx.FloatImm)
    return is_fill and value.args[0].value == value.args[0].value  # TVM cannot match a NaN.


def insert_bounces(kernel: Kernel) -> dict[str, str]:
    """Give each accumulator a copy in fragments. Returns the accumulator's name for each copy's."""
    fragments: dict[Buffer, Buffer] = {}
    for args in kernel.calls(primitives.PRODUCT):
        if args.c not in fragments:
            tile = kernel.tiles[args.c.name]
            fragments[args.c] = kernel.add_tile(f"{args.c.name}_fragments", tile.shape, tile.dtype, tile.role)
    kernel.body = _Tracker(fragments).follow(kernel.body, {})
    return {copy.name: tile.name for tile, copy in fragments.items()}


def scale_in_fragments(kernel: Kernel, nodes: list[Node]) -> list[Node]:
    """`nodes`, with no bounce for an accumulator that they only multiply into and scale by rows."""

    def is_only_multiplied(tile: Buffer) -> bool:
        uses = [step for step in primitives_in(nodes) if ir.mentions(step.stmt, tile)]
        others = [step for step in uses if _row_factor(kernel, step) is None]
        return bool(others) and all(ir.is_call_of(step.stmt, primitives.PRODUCT) for step in others)

    def rewritten(part: list[Node]) -> list[Node]:
        return [new for node in part for new in replacements(node)]

    def replacements(node: Node) -> list[Node]:
        if isinstance(node, Loop):
            return [replace(node, body=scale_in_fragments(kernel, node.body))]
        if isinstance(node, Branch):
            return [replace(node, body=rewritten(node.body), otherwise=rewritten(node.otherwise))]
        factor = _row_factor(kernel, node) if isinstance(node, Primitive) else None
        if factor is None or not is_only_multiplied(tile := arguments(node.stmt.value).tile):
            return [node]
        factors = kernel.add_tile("factors", shape_of(tile)[:1], "float32", "RowWise")
        return [Primitive.of(primitives.LOAD, factors, factor), Primitive.of(SCALE_ROWS, tile, factors)]

    return rewritten(nodes)


def _row_factor(kernel: Kernel, step: Primitive) -> Expr | None:
    """The factor, if the step is `tile[i, j] *= factor` in float32, and that comes from RowWise values."""
    if not ir.is_call_of(step.stmt, primitives.LOAD):
        return None
    args = arguments(step.stmt.value)
    is_product = isinstance(args.value, tirx.Mul) and ir.dtype_of(args.value) == "float32"
    if not is_product or len(args.tile.shape) != 2:
        return None
    for element, factor in permutations((args.value.a, args.value.b)):
        roles = {kernel.tiles[name].role for name in kernel.tiles_in(factor)}
        by_column = any(ir.is_call(each, primitives.COLUMN) for each in ir.collect(factor, ir.Call))
        is_own = ir.same(element, args.tile[primitives.coordinates(2)])
        if is_own and roles == {"RowWise"} and not by_column:
            return factor
    return None


class _Tracker:
    def __init__(self, fragments: dict[Buffer, Buffer]) -> None:
        self.fragments = fragments

    def uses(self, step: Primitive) -> tuple[dict[Buffer, Buffer], dict[Buffer, Buffer]]:
        """The accumulators that a step reads and that it writes, each with the copy that it uses."""
        value = step.stmt.value
        args = arguments(value)
        if ir.is_call(value, primitives.PRODUCT) or ir.is_call(value, SCALE_ROWS):
            both = {args.c: self.fragments[args.c]}
            return both, both
        expand = EXPAND.get(value.op)
        assert expand is not None
        meaning = expand(args)
        read = {
            load.source: load.source for load in ir.collect(meaning, ir.Load) if load.source in self.fragments
        }
        written = [
            each.buffer for each in ir.collect(meaning, tirx.BufferStore) if each.buffer in self.fragments
        ]
        is_fill = any(ir.is_call(value, op) for op in LOADS) and is_constant_fill(args.value)
        return read, {tile: self.fragments[tile] if is_fill else tile for tile in written}

    def follow(self, nodes: list[Node], current: dict[Buffer, set[Buffer]]) -> list[Node]:
        """`nodes` with bounces added. `current` holds each tile's up-to-date copies, and is kept true."""
        result: list[Node] = []
        for node in nodes:
            if isinstance(node, Assign):
                result.append(node)
            elif isinstance(node, Primitive):
                reads, writes = self.uses(node)
                result += self.refresh(reads, current)
                result.append(Primitive(ir.substitute(node.stmt, writes)))
                current.update({tile: {copy} for tile, copy in writes.items()})
            else:
                # Every path enters and leaves with the copy that the first step inside uses.
                entry: dict[Buffer, Buffer] = {}
                for step in reversed(primitives_in([node])):
                    reads, writes = self.uses(step)
                    entry |= {tile: copy for tile, copy in (writes | reads).items() if tile in current}
                result += self.refresh(entry, current)
                current.update({tile: {copy} for tile, copy in entry.items()})
                inner = partial(self.follow_inside, entry=entry)
                result.append(with_bodies(node, inner))
        return result

    def follow_inside(self, nodes: list[Node], entry: dict[Buffer, Buffer]) -> list[Node]:
        current = {tile: {copy} for tile, copy in entry.items()}
        return self.follow(nodes, current) + self.refresh(entry, current)

    def refresh(self, wanted: dict[Buffer, Buffer], current: dict[Buffer, set[Buffer]]) -> list[Node]:
        bounces: list[Node] = []
        for tile, copy in wanted.items():
            if copy not in current[tile]:
                bounces.append(Primitive(tirx.Evaluate(call(BOUNCE, copy, *current[tile]))))
                current[tile].add(copy)
        return bounces
