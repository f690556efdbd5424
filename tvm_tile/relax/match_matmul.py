"""`relax.matmul`, with the ops after it that its kernel can take in."""

from dataclasses import dataclass, replace
from typing import Any

from tvm_tile import ir
from tvm_tile.ir import Buffer, Expr
from tvm_tile.schedules.common.views import View
from tvm_tile.schedules.matmul.epilogue import EPILOGUES
from tvm_tile.schedules.matmul.op import Matmul
from tvm_tile.schedules.matmul.prepacked_op import PrepackedMatmul
from tvm_tile.schedules.rowwise.normalise import FLOATS

from .constant_weights import ConstantWeights
from .dataflow import RESHAPES, Graph, op_name
from .kernel_call import Kernel
from .tensors import dense, dtype_of, shape_of


@dataclass(frozen=True)
class Chain:
    """A product and what is fused into it. `bias` has the product's shape, and `result` its elements."""

    result: Expr
    bias: View | None = None
    epilogue: str | None = None


def matmul_kernel(
    graph: Graph, var: Expr, constants: ConstantWeights | None, **options: Any
) -> Kernel | None:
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

    panels = constants.panels(graph, b) if constants else None
    views = {"A": a, "B": b} if panels is None else {"A": a, "W": panels}
    if chain.bias:
        views["bias"] = chain.bias.without_repeats()
    views["C"] = dense(chain.result, shape)
    options["epilogue"] = chain.epilogue
    if dtype_of(left) != "float32" or panels is not None:
        del options["precision"]
    name = "_".join(filter(None, ["matmul", "bias" if chain.bias else None, chain.epilogue]))

    declaration = Matmul if panels is None else PrepackedMatmul

    def write(**arrays: Buffer) -> None:
        ir.builder.evaluate(declaration.call(**arrays, **options))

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
    view, copy = (
        each.take(vector) if len(each.shape) == 1 else each for each in (graph.view(tensor), dense(tensor))
    )
    return (view if _is_readable(view) else copy).without_repeats(slice(-2))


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
        if addend is None or not graph.view(addend).broadcasts_to(shape_of(chain.result)):
            return None
        bias = graph.view(addend).broadcast_to(shape_of(chain.result)).reshape(shape)
        return bias and replace(chain, result=user, bias=bias)
    return None


def _is_rounding(before: Expr, after: Expr) -> bool:
    """Whether a cast only drops bits. A rounded value that is widened again must stay rounded."""
    source, target = dtype_of(before), dtype_of(after)
    return source == target or (
        source in FLOATS and target in FLOATS and ir.itemsize(target) < ir.itemsize(source)
    )
