"""What one Relax op computes, as the assignments that TVM's legaliser writes for it."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import tvm
from tvm import relax, s_tir, tirx
from tvm_ffi import StructuralKey

from tvm_tile import ir
from tvm_tile.ir import Buffer, Expr
from tvm_tile.tensorizer.nests import Assignment, Mismatch, read_nest
from tvm_tile.tensorizer.rewrite import open_function
from tvm_tile.tile import graph
from tvm_tile.tile.checks import checked

from .dataflow import op_name
from .legalisers import legalize_ops
from .tensors import dtype_of, is_known, shape_of

GATHERS = ("take", "gather_elements", "gather_nd", "index_tensor")


def operands_of(call: Expr) -> list[Expr]:
    """The tensors that an op reads. A constant with no axes is compiled in, and is not among them."""
    args = (x for arg in call.args for x in (arg.fields if isinstance(arg, relax.Tuple) else [arg]))
    return [each for each in args if _is_operand(each)]


def _is_operand(arg: Expr) -> bool:
    return isinstance(arg.ty, relax.TensorType) and not (
        isinstance(arg, tvm.ir.Constant) and arg.ty.ndim == 0
    )


def signature_of(call: Expr) -> Any:
    """Equal for calls that differ only in which tensors they read."""

    def abstract(arg: Expr) -> Any:
        if isinstance(arg, relax.Tuple):
            return list(map(abstract, arg.fields))
        return arg.ty if _is_operand(arg) else arg

    return StructuralKey([call.op, call.attrs, *map(abstract, call.args)])


@dataclass(frozen=True, eq=False)
class Legalised:
    name: str
    function: Any
    arguments: Sequence[Expr]
    """For each parameter but the result: the position of an operand, a constant or a size."""
    sizes: Sequence[Expr]
    """The Relax function's variables that it uses."""
    reduces: bool = False
    is_costly: bool = False
    """Whether an element takes so long that it is better stored than computed again."""

    def assignments(self, operands: Sequence[Buffer], result: Buffer) -> list[Assignment]:
        """It raises Mismatch if the op is no plain loops."""
        function = s_tir.renew_defs(self.function)
        given = [operands[each] if isinstance(each, int) else each for each in self.arguments] + [result]
        sizes = {}
        for param, value in zip(function.params, given, strict=True):
            if not tirx.is_buffer_var(param):
                sizes[param] = value
            elif tirx.is_buffer_var(value):
                pairs = zip(param.shape, value.shape, strict=True)
                sizes |= {own: size for own, size in pairs if isinstance(own, ir.Var)}
        buffers = [each for each in function.params if tirx.is_buffer_var(each)]
        function = ir.substitute(tirx.PrimFunc(buffers, function.body), sizes)
        arrays = [x for x in given if tirx.is_buffer_var(x) or isinstance(x.ty, relax.TensorType)]
        values = dict(zip(function.params, arrays, strict=True))

        def element(load: Expr) -> Expr:
            array = values.get(load.source, load.source)
            if isinstance(array, tvm.ir.Constant):
                return tirx.const(array.value.numpy().item(), dtype_of(array))
            axes = zip(load.indices, array.shape, strict=True)
            return array[tuple(self._checked(*each) for each in axes)]

        nests = open_function(function)[1]
        return [
            replace(each, element=element(each.element), value=ir.rewrite(each.value, ir.Load, element))
            for nest in nests
            for each in read_nest(nest)
        ]

    def _checked(self, index: Expr, extent: Expr) -> Expr:
        """TVM would read outside the array at a bad index, such as a token past the vocabulary."""
        if not ir.collect(index, ir.Load):
            return index
        index, extent = ir.i64(index), ir.i64(extent)
        nearest = tirx.max(tirx.min(index, extent - 1), ir.i64(0))
        if self.name not in GATHERS:  # Others may read where they then use nothing.
            return nearest
        return checked(
            nearest, tirx.all(index >= 0, index < extent), f"{self.name}: an index is out of range"
        )


def placeholder(tensor: Expr) -> Buffer:
    return ir.buffer(
        "x", [ir.simplify(ir.i64(each)) for each in shape_of(tensor)], dtype_of(tensor), "global"
    )


def legalise(call: Expr) -> Legalised | None:
    """None unless the op is one function of plain loops, with one result."""
    operands = operands_of(call)
    params = [relax.Var(f"x{n}", each.ty) for n, each in enumerate(operands)]
    unused = iter(params)

    def abstract(arg: Expr) -> Expr:
        if isinstance(arg, relax.Tuple):
            return relax.Tuple(list(map(abstract, arg.fields)))
        return next(unused) if _is_operand(arg) else arg

    builder = relax.BlockBuilder()
    with builder.function("main", params):
        result = builder.emit(ir.Call(call.op, list(map(abstract, call.args)), call.attrs, call.ty_args))
        builder.emit_func_output(result)
    try:
        mod = legalize_ops()(builder.get())
    except Exception:  # Another pass may yet take the op. If none does, the build says what is wrong.
        return None
    calls = [x.value for x in ir.collect(mod["main"], relax.VarBinding) if not isinstance(x.value, ir.Var)]
    if (
        list(map(op_name, calls)) != ["call_tir"]
        or not is_known(calls[0])
        or not ir.same(calls[0].ty, call.ty)
    ):
        return None
    function, args = mod[calls[0].args[0]], calls[0].args[1].fields
    if any(isinstance(each, tvm.ir.Constant) and _is_operand(each) for each in args):
        return None
    positions = {param: n for n, param in enumerate(mod["main"].params)}
    arguments = [positions.get(each, each) for each in args]
    sizes = ir.collect([each for each in args if not isinstance(each.ty, relax.TensorType)], ir.Var)
    name = str(op_name(call)).rpartition(".")[2]
    op = Legalised(name, function, arguments, sizes)
    try:
        assignments = op.assignments(list(map(placeholder, operands)), placeholder(call))
    except Mismatch:
        return None
    nodes = [node for each in assignments for node in graph.nodes(each.value)]
    is_costly = any(isinstance(x, tirx.Div | ir.Call) and not graph.is_choice(x) for x in nodes)
    return replace(op, reduces=any(each.update() for each in assignments), is_costly=is_costly)
