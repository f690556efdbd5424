"""Compute what depends only on constants, once, while the pass runs.

TVM's `FoldConstant` builds a module for each op, and also copies what a kernel would read through a view.
"""

from typing import Any

import tvm
from tvm import relax

from tvm_tile import ir
from tvm_tile.ir import Expr

from .dataflow import RESHAPES, op_name
from .legalisers import legalize_ops
from .simplify import mutable_variables
from .tensors import count_of, dtype_of, is_known

_VIEWS = (None, *RESHAPES, "permute_dims", "broadcast_to", "split", "strided_slice")
_SLOW = ("matmul", "einsum", "nn.conv", "nn.attention")
"""Ops that plain loops may take minutes for, by the start of their names."""
_MOST_GROWTH = 1 << 20
"""The bytes by which a result may exceed its operands. Quantised weights so stay small."""
_TARGET = tvm.target.Target({"kind": "llvm", "opt-level": 1})


def with_constants_folded(function: Any) -> Any:
    return relax.analysis.remove_all_unused(ir.rewrite(function, relax.DataflowBlock, _folded))


def _folded(block: Any) -> Any:
    mutable = mutable_variables(block)
    constant: dict[Expr, Any] = {}
    for binding in block.bindings:
        is_fixed = all(each in constant for each in relax.analysis.free_vars(binding.value))
        if is_fixed and binding.var not in mutable and _can_fold(binding):
            constant[binding.var] = binding

    used, wanted = set(), []
    for binding in reversed(block.bindings):
        var, is_view = binding.var, op_name(binding.value) in _VIEWS
        if var not in constant or (var in used and (is_view or not is_known(var))):
            used.update(relax.analysis.free_vars(binding.value))
        elif var in used:
            wanted.append(var)
    if not wanted:
        return block
    values = dict(zip(wanted, _evaluate(list(constant.values()), wanted), strict=True))
    bindings = [relax.VarBinding(x.var, values[x.var]) if x.var in values else x for x in block.bindings]
    return relax.DataflowBlock(bindings)


def _can_fold(binding: Any) -> bool:
    value, name = binding.value, op_name(binding.value)
    if not isinstance(binding, relax.VarBinding) or ir.collect(binding.var.ty, ir.Var):
        return False
    if name is None:
        return isinstance(value, ir.Var | tvm.ir.Constant | relax.Tuple | relax.TupleGetItem)
    if name.startswith(_SLOW) or value.op.get_attr("FLegalize") is None:
        return False
    args = [x for arg in value.args for x in (arg.fields if isinstance(arg, relax.Tuple) else [arg])]
    if ir.collect([each for each in args if not isinstance(each.ty, relax.TensorType)], ir.Var):
        return False  # It takes a symbolic size.
    if name == "split":
        return True
    if not is_known(binding.var):
        return False
    return _bytes(binding.var) <= sum(map(_bytes, filter(is_known, args))) + _MOST_GROWTH


def _bytes(tensor: Expr) -> int:
    return (count_of(tensor) or 0) * ir.itemsize(dtype_of(tensor))


def _evaluate(bindings: list[Any], wanted: list[Expr]) -> list[Expr]:
    results = relax.Tuple(wanted)
    output = relax.Var("output", relax.TupleType([each.ty for each in wanted]))
    block = relax.DataflowBlock([*bindings, relax.VarBinding(output, results)])
    function = relax.Function([], relax.SeqExpr([block], output), output.ty).with_attr(
        "global_symbol", "main"
    )
    mod = tvm.IRModule({"main": relax.analysis.remove_all_unused(function)})
    machine = relax.VirtualMachine(tvm.compile(legalize_ops()(mod), _TARGET), tvm.cpu(), memory_cfg="naive")
    return [relax.const(each) for each in machine["main"]()]
