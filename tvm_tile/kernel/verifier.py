"""Refuse a user's primitive that an engine would run wrongly, element by element."""

from tvm import s_tir, tirx

from tvm_tile import ir
from tvm_tile.engines import Engine, Unsupported
from tvm_tile.ir import Expr, Stmt
from tvm_tile.tile.primitives import OPERANDS, READ_ONLY

from .tree import Kernel


def check_own_primitive(name: str, nest: Stmt, kernel: Kernel, engine: Engine) -> None:
    """`nest` is what the primitive means, and `engine` has no schedule for it."""

    def refuse(reason: str) -> Unsupported:
        return Unsupported(f"{name} has no schedule on the engine {engine.name!r}, and {reason}")

    target, position = _written(nest) or (None, [])
    if target is None or kernel.tiles_in(target) != [target.name]:
        raise refuse("its block is not `tile[i, j] = value` for every element of a tile")
    written = kernel.tiles[target.name]
    if written.role in READ_ONLY:
        raise refuse(f"it writes a {written.role}, which is read-only")
    for load in ir.collect(nest, ir.Load):
        if not kernel.tiles_in(load.source):
            continue
        tile = kernel.tiles[load.source.name]
        rank = len(tile.shape)
        is_own = tile.shape == written.shape[:rank] and ir.same(list(load.indices), position[:rank])
        if tile is written and not is_own:
            raise refuse("it reads other elements of the tile that it writes; write a second tile")
        if engine.pipeline == "host" or tile.role == "Staged":
            continue
        if tile.role in OPERANDS:
            raise refuse(f"it reads a {tile.role}, which only a product can")
        if not is_own:
            raise refuse(
                f"it reads elements of a {tile.role} that other threads hold; read a tile of the same shape "
                "at [i, j], a RowWise at [i], or a Staged tile anywhere"
            )


def _written(nest: Stmt) -> tuple[ir.Buffer, list[Expr]] | None:
    """The buffer that a nest of loops assigns each element of once, and the variables that index it."""
    counters, shape = [], []
    while isinstance(nest, tirx.For) and ir.is_zero(nest.min) and nest.step is None:
        counters.append(nest.loop_var)
        shape.append(ir.constant(nest.extent))
        nest = nest.body
    if isinstance(nest, s_tir.SBlockRealize):
        is_plain = ir.same(list(nest.iter_values), counters) and ir.proves(nest.predicate)
        if not is_plain or nest.block.init is not None:
            return None
        counters, nest = [axis.var for axis in nest.block.iter_vars], nest.block.body
    if not (isinstance(nest, tirx.BufferStore) and ir.same(list(nest.indices), counters)):
        return None
    return (nest.buffer, counters) if list(map(ir.constant, nest.buffer.shape)) == shape else None
