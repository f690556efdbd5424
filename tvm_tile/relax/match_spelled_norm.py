"""An RMS norm or a layer norm that is spelled out, as Llama's is and as older ONNX files have theirs."""

import math
from typing import Any

from tvm_tile.ir import Expr
from tvm_tile.schedules import LayerNorm, RmsNorm
from tvm_tile.schedules.common.views import equal, product

from .dataflow import Graph
from .kernel_call import Kernel
from .match_rowwise import rows_kernel
from .tensors import dtype_of, is_known, number_of, shape_of


def spelled_norm_kernel(graph: Graph, root: Expr, **_: Any) -> Kernel | None:
    """`root` is the sqrt or rsqrt in `d / sqrt(mean(d ** 2) + eps)`, where d is x or `x - mean(x)`."""
    variance, eps = _plus_number(graph, graph.values[root].args[0])
    result, scaled = _divided_by_root(graph, root)
    if eps is None or not 0 <= eps < math.inf or scaled is None:
        return None
    x = _centred(graph, scaled)
    if not (
        _is_mean_square(graph, variance, scaled)
        or (x is not None and _is_of_rows(graph, variance, "variance", x))
    ):
        return None
    op, x = (RmsNorm, scaled) if x is None else (LayerNorm, x)

    # The kernel itself works in float32.
    narrow, cast = graph.arguments(x, "astype"), graph.only_user(result, "astype")
    dtypes = [dtype_of(each) for each in (*narrow, x, cast) if each is not None and is_known(each)]
    if dtypes in (["float16", "float32", "float16"], ["bfloat16", "float32", "bfloat16"]):
        x, result = narrow[0], cast
    args, (*outer, length) = [x], shape_of(x)
    for name in ("multiply", "add") if op is LayerNorm else ("multiply",):
        user = graph.only_user(result, name)
        vector = None if user is None else graph.other_argument(user, result)
        if vector is None or not _is_row(vector, x):
            break
        args, result = [*args, vector], user
        graph.fused.add(user)
    return rows_kernel(graph, result, args, op, (product(outer), length), eps=eps)


def _plus_number(graph: Graph, var: Expr) -> tuple[Expr, float | None]:
    terms = sorted(graph.arguments(var, "add"), key=lambda each: number_of(each) is not None)
    return (terms[0], number_of(terms[1])) if terms and terms[0].ty.ndim == var.ty.ndim else (var, None)


def _divided_by_root(graph: Graph, root: Expr) -> tuple[Expr, Expr | None]:
    """The quotient and its numerator, whether that is divided or is multiplied by the reciprocal."""
    if graph.op_of(root) == "sqrt":
        quotient = graph.users(root).get("divide")
        if quotient is None or not graph.values[quotient].args[1].same_as(root):
            return root, None
        numerator = graph.values[quotient].args[0]
        if number_of(numerator) != 1:
            return quotient, numerator
        root = quotient
    result = graph.users(root).get("multiply")
    if result is None:
        return root, None
    numerator = graph.other_argument(result, root)
    return result, numerator if numerator is not None and numerator.ty.ndim == result.ty.ndim else None


def _centred(graph: Graph, var: Expr) -> Expr | None:
    """The x of `x - mean(x)`."""
    terms = graph.arguments(var, "subtract")
    return terms[0] if terms and _is_of_rows(graph, terms[1], "mean", terms[0]) else None


def _is_of_rows(graph: Graph, var: Expr, name: str, x: Expr) -> bool:
    """Whether `var` is this reduction of each row of x, in a shape that broadcasts back."""
    if (
        graph.op_of(var) != name
        or not graph.values[var].args[0].same_as(x)
        or not is_known(x)
        or not shape_of(x)
    ):
        return False
    attrs, rank = graph.values[var].attrs, len(shape_of(x))
    return bool(attrs.keepdims) and [int(axis) % rank for axis in attrs.axis or ()] == [rank - 1]


def _is_mean_square(graph: Graph, mean: Expr, x: Expr) -> bool:
    squares = graph.arguments(mean, "mean")
    if not squares or not _is_of_rows(graph, mean, "mean", squares[0]) or squares[0].ty.ndim != x.ty.ndim:
        return False
    power = graph.arguments(squares[0], "power")
    factors = power[:1] if power and number_of(power[1]) == 2 else []
    factors = factors or graph.arguments(squares[0], "multiply") or graph.arguments(squares[0], "square")
    return bool(factors) and all(map(x.same_as, factors))


def _is_row(vector: Expr, x: Expr) -> bool:
    """Whether it has one element for each column of x."""
    shape, length = shape_of(vector), shape_of(x)[-1]
    return 0 < len(shape) <= x.ty.ndim and equal(shape[-1], length) and equal(product(shape[:-1]), 1)
