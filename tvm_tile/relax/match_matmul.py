"""`relax.matmul`, with the ops after it that its kernel can take in."""

from dataclasses import dataclass, replace
from typing import Any

from tvm_tile import ir
from tvm_tile.ir import Buffer, Expr
from tvm_tile.schedules.common.views import View, equal, product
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
    """A product and what is fused into it. Each view has the product's shape, and `result` its elements."""

    result: Expr
    bias: View | None = None
    epilogue: str | None = None
    gate: View | None = None
    residual: View | None = None

    @property
    def operands(self) -> dict[str, View]:
        views = {"bias": self.bias, "gate": self.gate, "residual": self.residual}
        return {name: view for name, view in views.items() if view is not None}

    @property
    def name(self) -> str:
        steps = ["bias" if self.bias else None, self.epilogue, *(x for x in self.operands if x != "bias")]
        return "_".join(filter(None, ["matmul", *steps]))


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
    while longer := _extend(graph, last, shape):
        last = longer
        graph.fused.add(last.result)
        # A reshape at the end is left, since other kernels read through it.
        chain = chain if op_name(graph.values[last.result]) in RESHAPES else last

    is_one_matrix = equal(product(b.shape[:-2]), 1)
    panels = constants.panels(b.take([-2, -1])) if constants and is_one_matrix else None
    views = {"A": a, "B": b} if panels is None else {"A": a, "W": panels}
    views |= {name: view.without_repeats() for name, view in chain.operands.items()}
    views["C"] = dense(chain.result, shape)
    options["epilogue"] = chain.epilogue
    if dtype_of(left) != "float32" or panels is not None:
        del options["precision"]

    declaration = Matmul if panels is None else PrepackedMatmul

    def write(**arrays: Buffer) -> None:
        ir.builder.evaluate(declaration.call(**arrays, **options))

    return Kernel(chain.name, chain.result, views, write)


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


def _extend(graph: Graph, chain: Chain, shape: tuple[Expr, ...]) -> Chain | None:
    """The chain with one more op, if its result has no other use."""
    users = graph.users(chain.result)
    if len(users) != 1:
        return None
    ((name, user),) = users.items()
    is_linear = chain.epilogue is None and chain.gate is None and chain.residual is None
    activation = str(name).removeprefix("nn.")
    if name in RESHAPES or (name == "astype" and _is_rounding(chain.result, user)):
        return replace(chain, result=user)
    if is_linear and activation in EPILOGUES:
        return replace(chain, result=user, epilogue=activation)
    if name == "add" and is_linear and chain.bias is None:
        role = "bias"
    elif name == "add" and chain.residual is None:
        role = "residual"
    elif name == "multiply" and chain.gate is None and chain.residual is None:
        role = "gate"
    else:
        return None
    other = graph.other_argument(user, chain.result)
    if other is None or not graph.view(other).broadcasts_to(shape_of(chain.result)):
        return None
    view = graph.view(other).broadcast_to(shape_of(chain.result)).reshape(shape)
    operands: dict[str, Any] = {role: view}
    return view and replace(chain, result=user, **operands)


def _is_rounding(before: Expr, after: Expr) -> bool:
    """Whether a cast only drops bits. A rounded value that is widened again must stay rounded."""
    source, target = dtype_of(before), dtype_of(after)
    return source == target or (
        source in FLOATS and target in FLOATS and ir.itemsize(target) < ir.itemsize(source)
    )
