"""`relax.matmul`, with the ops after it that its kernel can take in."""

from dataclasses import dataclass, replace
from typing import Any

from tvm_tile import ir
from tvm_tile.ir import Buffer, Expr
from tvm_tile.schedules.matmul.epilogue import EPILOGUES
from tvm_tile.schedules.matmul.op import matmul
from tvm_tile.schedules.rowwise.normalise import FLOATS

from .dataflow import RESHAPES, Graph, op_name
from .kernel_call import Kernel
from .views import View, dtype_of, equal, shape_of, size


@dataclass(frozen=True)
class Chain:
    """A product and what is fused into it. `bias` has the product's shape, and `result` its elements."""

    result: Expr
    bias: View | None = None
    epilogue: str | None = None


def matmul_kernel(graph: Graph, var: Expr, **options: Any) -> Kernel | None:
    left, right = graph.values[var].args
    if dtype_of(left) != dtype_of(right) or not _can_store(dtype_of(left), dtype_of(var)):
        return None
    a, b = _matrices(graph, left, [None, 0]), _matrices(graph, right, [0, None])
    batch = shape_of(var)[: max(len(a.shape), len(b.shape)) - 2]
    shape = (*batch, a.shape[-2], b.shape[-1])
    chain = last = Chain(var)
    while longer := _extend(graph, last, shape, dtype_of(left)):
        last = longer
        graph.fused.add(last.result)
        # A reshape at the end is left, since other kernels read through it.
        chain = chain if op_name(graph.values[last.result]) in RESHAPES else last

    # A weight that the whole batch shares makes one tall product of it.
    if all(equal(each, 1) for each in b.shape[:-2]):
        tall = size(shape[:-1]), shape[-1]
        rows = a.reshape((tall[0], a.shape[-1])) if equal(size(a.shape[:-1]), tall[0]) else None
        bias = chain.bias and chain.bias.reshape(tall)
        if rows and _is_readable(rows) and bool(bias) == bool(chain.bias):
            a, b, shape, chain = rows, b.take([-2, -1]), tall, replace(chain, bias=bias)

    # A single column is best read as a row.
    transpose_a = not a.has_unit_stride
    transpose_b = b.T.has_unit_stride and (not b.has_unit_stride or equal(shape[-1], 1))
    views = {"A": a.T if transpose_a else a, "B": b.T if transpose_b else b}
    if chain.bias:
        views["bias"] = chain.bias.without_repeats()
    views["C"] = View.dense(chain.result, shape)
    options |= {"transpose_a": transpose_a, "transpose_b": transpose_b, "epilogue": chain.epilogue}
    if dtype_of(left) != "float32":
        del options["precision"]
    name = "_".join(["matmul", *["bias"] * bool(chain.bias), *filter(None, [chain.epilogue])])

    def write(**arrays: Buffer) -> None:
        ir.builder.evaluate(matmul(**arrays, **options))

    return Kernel(name, chain.result, views, write)


def _can_store(operand: str, result: str) -> bool:
    """Whether the kernel's sums are at least as exact as a result of this dtype."""
    if operand == "int8":
        return result == "int32"
    return operand in FLOATS and result in FLOATS and (result != "float64" or operand == "float64")


def _is_readable(view: View) -> bool:
    return view.has_unit_stride or view.T.has_unit_stride


def _matrices(graph: Graph, tensor: Expr, vector: list[int | None]) -> View:
    """An operand, with its rows or its columns dense. A vector takes the axes `vector`."""
    view, dense = (
        each.take(vector) if len(each.shape) == 1 else each
        for each in (graph.view(tensor), View.dense(tensor))
    )
    return (view if _is_readable(view) else dense).without_repeats(-2)


def _extend(graph: Graph, chain: Chain, shape: tuple[Expr, ...], operand: str) -> Chain | None:
    """The chain with one more op, if its result has no other use."""
    users = graph.users(chain.result)
    is_open = chain.epilogue is None
    if users.keys() == {"sigmoid", "multiply"} and is_open and operand in FLOATS:
        # This is how PyTorch decomposes silu.
        gated = users["multiply"]
        is_silu = gated.same_as(graph.only_user(users["sigmoid"], "multiply"))
        return replace(chain, result=gated, epilogue="silu") if is_silu else None
    if len(users) != 1:
        return None
    ((name, user),) = users.items()
    activation = str(name).removeprefix("nn.")
    if name in RESHAPES or (name == "astype" and _is_rounding(chain.result, user)):
        return replace(chain, result=user)
    if is_open and activation in EPILOGUES:
        return replace(chain, result=user, epilogue=activation)
    if is_open and name == "add" and chain.bias is None:
        addend = graph.other_argument(user, chain.result)
        bias = None if addend is None else graph.view(addend).broadcast_to(shape_of(chain.result))
        bias = bias and bias.reshape(shape)
        return bias and replace(chain, result=user, bias=bias)
    return None


def _is_rounding(before: Expr, after: Expr) -> bool:
    """Whether a cast only drops bits. A rounded value that is widened again must stay rounded."""
    source, target = dtype_of(before), dtype_of(after)
    return source == target or (
        source in FLOATS and target in FLOATS and ir.itemsize(target) < ir.itemsize(source)
    )
