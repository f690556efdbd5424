"""Choose a kernel's engine, and apply that engine's rules to the kernel's blocks."""

from dataclasses import replace
from typing import Any

from tvm_tile import ir
from tvm_tile.engines import SCHEDULE, Arranged, Engine, choose
from tvm_tile.kernel.tree import Kernel
from tvm_tile.ops import arguments
from tvm_tile.tile.primitives import PRODUCT

TENSORIZED = "tt.tensorized"
"""The annotation of a primitive's block once an engine has scheduled it."""


def arrange_kernel(kernel: Kernel, target: Any) -> Arranged:
    """Give a kernel to the engine that it names, or else to the fastest that can run it."""

    def attempt(engine: Engine) -> Arranged:
        for dtype in {ir.dtype_of(args.a) for args in kernel.calls(PRODUCT)} or [None]:
            engine.check(target, dtype, kernel.options.precision)
        own = replace(kernel, tiles=dict(kernel.tiles))  # An engine may rewrite a kernel, and then refuse it.
        return Arranged(own, engine, engine.arrange(own, target), calls={})

    return choose(kernel.options.engine, attempt)


def schedule_kernel(sch: Any, arranged: Arranged) -> None:
    """Move each tile to its storage's scope, and tensorize the blocks that the engine has a rule for."""
    blocks = {label: sch.get_sblock(label) for label in arranged.calls}
    storages, tiles = arranged.arrangement.storage, arranged.kernel.tiles
    for block in blocks.values():
        for index, region in enumerate(sch.get(block).writes):
            storage = storages.get(region.source.name)
            if storage and region.source.scope() == "local" and storage.scope != "local":
                sch.set_scope(block, index, storage.scope)
                renamed = sch.get(block).writes[index].source.name
                storages[renamed], tiles[renamed] = storage, tiles[region.source.name]
    for label, call in arranged.calls.items():
        rule = SCHEDULE(arranged.engine.name).get(call.op)
        if rule and rule(sch, sch.get_child_blocks(blocks[label])[0], arguments(call), arranged.arrangement):
            sch.annotate(blocks[label], TENSORIZED, 1)
