"""`relax.cumsum` along the last axis, as in Transformers' masks. TVM's has a race on a GPU."""

from typing import Any

import tvm_tile as tt
from tvm_tile import ir
from tvm_tile.ir import Buffer, Expr
from tvm_tile.schedules.common.views import product

from .dataflow import Graph
from .kernel_call import Kernel
from .tensors import dense, dtype_of, shape_of

_ROWS, _COLUMNS = 8, 128


def cumsum_kernel(graph: Graph, var: Expr, **_: Any) -> Kernel | None:
    call, shape = graph.values[var], shape_of(var)
    is_last = call.attrs.axis is not None and len(shape) > 0 and (call.attrs.axis + 1) % len(shape) == 0
    if not is_last or call.attrs.exclusive or dtype_of(var) not in ("int32", "int64", "float32", "float64"):
        return None
    x, merged = call.args[0], (product(shape[:-1]), shape[-1])

    def write(X: Buffer, Y: Buffer) -> None:
        rows, columns = map(ir.i32, Y.shape)
        with tt.grid((rows + _ROWS - 1) // _ROWS, name="cumsum") as block:
            carry = tt.RowWise(_ROWS, dtype=dtype_of(var))
            with ir.builder.serial(ir.i32(0), (columns + _COLUMNS - 1) // _COLUMNS) as chunk:
                corner, extents = (block * _ROWS, chunk * _COLUMNS), (_ROWS, _COLUMNS)
                tile = tt.Tile(tt.Strided(X, corner, extents), dtype=dtype_of(var))
                tile.cumsum(1, carry).store(tt.Strided(Y, corner, extents))

    return Kernel(
        "cumsum",
        var,
        {"X": graph.rows(x).reshape(merged) or dense(x, merged), "Y": dense(var, merged)},
        write,
    )
