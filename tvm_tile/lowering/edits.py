"""Check that what a user's own schedule has done to a function leaves its kernels right.

The stages after scheduling rely on the engine's choices, which the scheduled blocks do not hold. So a
scheduled function keeps its source. The choices are made again from that, and must give the same blocks.
"""

from typing import Any

import tvm_ffi
from tvm import s_tir, tirx
from tvm_ffi.dataclasses import py_class

from tvm_tile import ir
from tvm_tile.ir import Buffer, Stmt
from tvm_tile.kernel.tree import OP

from .describe import SOURCE
from .host import KERNEL, take_nests

_LAYOUT_ANNOTATIONS = {"buffer_dim_align": "storage_align", "double_buffer_scope": "a double buffer"}
"""What makes TVM's passes lay a buffer out otherwise than its shape says."""


@py_class("tvm_tile.Source", structural_eq="tree")
class Source(tvm_ffi.Object):  # type: ignore[misc]
    """What a function was scheduled from. TVM can print, save and parse it, unlike a bare PrimFunc."""

    func: tirx.PrimFunc
    target: str


def with_buffers(func: Any, buffers: dict[Buffer, Buffer]) -> Any:
    """`func` on other buffers. If it is scheduled, so is its source."""
    func = ir.substitute(func, buffers)
    if SOURCE not in func.attrs:
        return func
    source = func.attrs[SOURCE]
    return func.with_attr(SOURCE, Source(ir.substitute(source.func, buffers), source.target))


def name_of(target: Any) -> str:
    return str(target.attrs.get("arch") or target.attrs.get("mcpu") or target.kind.name)


def with_checked_kernels(edited: Any, scheduled: Any, target: Any) -> Any:
    """`edited`, if it has the kernels of `scheduled`: its source, scheduled for `target`."""
    then, now = edited.attrs[SOURCE].target, name_of(target)
    found, wanted = take_nests(edited)[1], take_nests(scheduled)[1]
    tiles: dict[Buffer, Buffer] = {}
    for name in sorted({*found, *wanted}):
        if name in found and name in wanted and _is_same(found[name], wanted[name]):
            tiles.update(zip(_tiles(found[name]), _tiles(wanted[name]), strict=True))
            continue
        part = _first_difference(found.get(name), wanted.get(name))
        hint = "" if then == now else f" It was scheduled for {then}, not {now}."
        raise ValueError(
            f"kernel {name!r} is not as tt.schedule leaves it: {part}. Its pipeline relies on its threads' "
            "layouts and on the order of its steps, so schedule only the function's other blocks, and "
            f"change the kernel by its plan or its text.{hint}"
        )
    # The later stages know tiles by their names, which a replayed trace need not give again.
    return edited.with_body(ir.substitute(edited.body, tiles))


def _is_same(a: Stmt, b: Stmt) -> bool:
    return bool(tvm_ffi.structural_equal(a, b, map_free_vars=True))


def _tiles(nest: Stmt) -> list[Buffer]:
    return [buffer for block in ir.collect(nest, s_tir.SBlock) for buffer in block.alloc_buffers]


def _first_difference(found: Stmt | None, wanted: Stmt | None) -> str:
    if found is None or wanted is None:
        return "its outermost loop has lost or changed its annotation"
    blocks = {block.name_hint: block for block in ir.collect(found, s_tir.SBlock)}
    for block in ir.collect(wanted, s_tir.SBlock):
        if OP in block.annotations and not (
            block.name_hint in blocks and _is_same(blocks[block.name_hint], block)
        ):
            return f"its block {block.name_hint!r} has changed"
    return "its loops have changed, or hold other blocks"


def check_surroundings(func: Any, nests: dict[str, Stmt]) -> None:
    """Refuse code around the kernels that TVM would lower in a way that they cannot follow."""
    for loop in ir.collect(func.body, tirx.For):
        is_plain = loop.kind in (tirx.ForKind.SERIAL, tirx.ForKind.UNROLLED)
        is_pipelined = "software_pipeline_stage" in loop.annotations
        if (is_pipelined or not is_plain) and any(ir.is_call(x, KERNEL) for x in ir.collect(loop, ir.Call)):
            raise ValueError(
                f"loop {loop.loop_var.name!r} launches a tile kernel, so it cannot be parallel, vectorized, "
                "bound or pipelined; make it an axis of tt.grid"
            )
    used: set[Buffer] = set(ir.collect(list(nests.values()), ir.Var))
    for block in ir.collect(func.body, s_tir.SBlock):
        shared = [region.source.name for region in block.writes if region.source in used]
        for key, what in _LAYOUT_ANNOTATIONS.items():
            if key in block.annotations and shared:
                raise ValueError(
                    f"block {block.name_hint!r} lays out {shared[0]!r} with {what}, which a tile kernel that "
                    "uses it cannot follow; give the buffer strides in the function's text"
                )
