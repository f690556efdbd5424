"""`relax.nn.attention`, whose tensors are [batch, length, heads, dim]."""

from typing import Any

from tvm import tirx

from tvm_tile import ir
from tvm_tile.ir import Buffer, Expr
from tvm_tile.schedules import Attention
from tvm_tile.schedules.attention.plan import USUAL_DIM
from tvm_tile.schedules.common.views import equal
from tvm_tile.schedules.rowwise.normalise import FLOATS

from .attention_operands import is_causal_mask, without_repeated_heads
from .dataflow import Graph
from .kernel_call import Kernel
from .tensors import dense, dtype_of, shape_of

_HEADS_FIRST = (0, 2, 1, 3)


def attention_kernel(graph: Graph, var: Expr, engine: str | None, **_: Any) -> Kernel | None:
    call = graph.values[var]
    q, k, v, *bias = call.args
    causal, window, scale = call.attrs.causal_mask, call.attrs.window_size, call.attrs.scale
    suits = (
        {dtype_of(k), dtype_of(v)} == {dtype_of(q)}
        and all(dtype_of(each) in FLOATS for each in call.args)
        and all(ir.proves(shape_of(each)[3] <= USUAL_DIM) for each in (q, v))
        and causal in (None, "TopLeft", "BottomRight")
        and (window is None or (causal is not None and int(window) > 0))
    )
    if not suits:
        return None
    views = {name: graph.rows(each).take(_HEADS_FIRST) for name, each in zip("QKV", call.args, strict=False)}
    views["K"], views["V"] = without_repeated_heads(graph, views["K"], views["V"])
    if bias:
        views["mask"] = graph.view(*bias).without_repeats()
    if bias and causal is None and is_causal_mask(views["mask"], shape_of(q)[1], shape_of(k)[1]):
        del views["mask"]
        causal = "BottomRight"
    views["O"] = dense(var).take(_HEADS_FIRST)
    left = None if window is None else int(window) - 1

    def write(**arrays: Buffer) -> None:
        def attend(**masks: Any) -> None:
            options = {"scale": None if scale is None else float(scale), "engine": engine}
            ir.builder.evaluate(Attention.call(**arrays, **options, **masks))

        queries, keys = (arrays[name].shape[2] for name in "QK")
        spare = ir.simplify(ir.i32(queries - keys))
        aligned = {"causal": causal == "BottomRight" or (causal == "TopLeft" and "top_left")}
        if left is not None:
            aligned["window"] = left, None
        if causal != "BottomRight" or ir.proves(spare <= 0) or equal(queries, 1):
            attend(**aligned)
            return

        # With more queries than keys, Relax moves the diagonal to the right, where `causal` moves it left.
        def keeps(b: Expr, h: Expr, i: Expr, j: Expr) -> Expr:
            return tirx.all(j <= i + spare, left is None or j >= i + spare - left)

        with ir.builder.If(spare <= 0):
            with ir.builder.Then():
                attend(**aligned)
            with ir.builder.Else():
                attend(mask_mod=keeps)

    return Kernel("attention", var, views, write)
