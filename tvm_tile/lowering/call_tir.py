"""Let Relax's pipelines take a tile kernel under `call_tir`, and leave it as it is."""

from typing import Any

import tvm
from tvm import s_tir
from tvm.relax.transform import _ffi_api as relax_passes

from .describe import uses_tiles

_OPAQUE = 8  # In TVM's OpPatternKind.


def as_opaque(func: Any) -> Any:
    """`func`, marked so that Relax neither schedules it nor fuses it with another."""
    if not isinstance(func.body, s_tir.SBlockRealize):  # Relax's passes expect a root block.
        func = func.with_body(s_tir.SBlockRealize([], True, s_tir.SBlock([], [], [], "root", func.body)))
    return func.with_attr({"tirx.is_scheduled": True, "op_pattern": _OPAQUE})


def _mark_tile_kernels(mod: Any, _: Any) -> Any:
    marked = {name: as_opaque(func) for name, func in mod.functions_items() if uses_tiles(func)}
    if marked:
        mod = mod.clone()
        for name, func in marked.items():
            mod[name] = func
    return mod


def install() -> None:
    """Chain onto `LegalizeOps`, which every pipeline runs before it looks into a PrimFunc.

    An `FLegalize` for `call_tir` would also make TVM copy and rename other programs' functions.
    """
    previous = relax_passes.LegalizeOps
    mark = tvm.transform.module_pass(_mark_tile_kernels, opt_level=0, name="tvm_tile.MarkTileKernels")

    def legalize_ops(*options: Any) -> Any:
        return tvm.transform.Sequential([previous(*options), mark])

    relax_passes.LegalizeOps = legalize_ops
