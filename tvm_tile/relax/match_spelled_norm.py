"""An RMS norm that is spelled out, as Llama's is and as PyTorch decomposes its own."""

import math
from typing import Any

import tvm

from tvm_tile.ir import Expr
from tvm_tile.schedules import RmsNorm
from tvm_tile.schedules.common.views import equal, product

from .dataflow import Graph
from .kernel_call import Kernel
from .match_rowwise import rows_kernel
from .tensors import dtype_of, is_known, shape_of


def spelled_norm_kernel(graph: Graph, root: Expr, **_: Any) -> Kernel | None:
    """`root` is an rsqrt. It looks for `x * rsqrt(mean(x ** 2, -1) + eps)`, with any casts and weight."""
    total = graph.arguments(graph.values[root].args[0], "add")
    eps = _number(total[1]) if total else None
    result = graph.users(root).get("multiply")
    if eps is None or not 0 <= eps < math.inf or result is None:
        return None
    x = graph.other_argument(result, root)
    if x is None or not _is_mean_square(graph, total[0], x):
        return None

    # The kernel itself works in float32.
    narrow, cast = graph.arguments(x, "astype"), graph.only_user(result, "astype")
    dtypes = [dtype_of(each) for each in (*narrow, x, cast) if each is not None and is_known(each)]
    if dtypes in (["float16", "float32", "float16"], ["bfloat16", "float32", "bfloat16"]):
        x, result = narrow[0], cast
    args, (*outer, length) = [x], shape_of(x)
    if (weighted := graph.only_user(result, "multiply")) is not None:
        weight = graph.other_argument(weighted, result)
        if weight is not None and len(shape_of(weight)) == 1 and equal(shape_of(weight)[0], length):
            args, result = [x, weight], weighted
    return rows_kernel(graph, result, args, RmsNorm, (product(outer), length), eps=eps)


def _is_mean_square(graph: Graph, mean: Expr, x: Expr) -> bool:
    averaged = graph.arguments(mean, "mean")
    if not averaged or not shape_of(x):
        return False
    attrs, (square,) = graph.values[mean].attrs, averaged
    power = graph.arguments(square, "power")
    factors = power[:1] if power and _number(power[1]) == 2 else []
    factors = factors or graph.arguments(square, "multiply") or graph.arguments(square, "square")
    axes = [int(axis) % len(shape_of(x)) for axis in attrs.axis or ()]
    return bool(
        attrs.keepdims and axes == [len(shape_of(x)) - 1] and factors and all(map(x.same_as, factors))
    )


def _number(value: Expr) -> float | None:
    return (
        float(value.value.numpy()) if isinstance(value, tvm.ir.GenericConst) and not shape_of(value) else None
    )
