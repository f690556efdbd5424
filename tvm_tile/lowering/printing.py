"""A kernel as TensorIR for a reader, between the stages that hold it in another form."""

from typing import Any

import tvm
from tvm import tirx

from tvm_tile import ir
from tvm_tile.engines import Arranged
from tvm_tile.ir import Code
from tvm_tile.kernel.tree import Assign, Kernel, Step, to_code
from tvm_tile.ops import call
from tvm_tile.tile.primitives import LAUNCH, scope_for

from .launcher import Launcher


def primitives(kernel: Kernel, storage: dict[str, str] | None = None, **options: Any) -> Code:
    """The kernel's calls, with each tile's role as its scope. `options` replace those of its `tt.grid`."""
    allocations, with_roles = [], {}
    for name, tile in kernel.tiles.items():
        with_roles[tile.buffer] = ir.buffer(name, tile.shape, tile.dtype, scope_for(tile.role))
        annotations = {"tt.storage": storage[name]} if storage and name in storage else {}
        allocations.append(tirx.AllocBuffer(with_roles[tile.buffer], annotations))
    allocations += map(tirx.AllocBuffer, kernel.scalars)
    body = ir.substitute(ir.seq(to_code(kernel.body, lambda node: node.stmt)), with_roles)
    return call(LAUNCH, **vars(kernel.options) | options), kernel.in_grid([allocations, body])


def arranged_primitives(arranged: Arranged) -> Code:
    storage = {name: type(each).__name__ for name, each in arranged.arrangement.storage.items()}
    return primitives(arranged.kernel, storage, engine=arranged.engine.name, warps=arranged.arrangement.warps)


def steps(kernel: Kernel) -> Code:
    """Each step under the name of its class, in loops over its positions."""

    def write(node: Assign | Step) -> Code:
        nest = node.stmt
        if isinstance(node, Assign):
            return nest
        for var, extent in reversed(list(zip(node.position, node.shape, strict=True))):
            nest = tirx.For(var, ir.i32(0), ir.i32(extent), tirx.ForKind.SERIAL, nest)
        return tirx.AttrStmt(0, "tt.step", tvm.ir.StringImm(type(node).__name__), nest)

    return kernel.in_grid([[tirx.AllocBuffer(each) for each in kernel.scalars], to_code(kernel.body, write)])


def launcher(launcher: Launcher) -> Code:
    arguments = zip(launcher.params, launcher.args, strict=True)
    return [tirx.Bind(param, tirx.reinterpret(param.ty, arg)) for param, arg in arguments], launcher.body
