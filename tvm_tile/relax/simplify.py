"""Give each value one name, so that patterns need not look through aliases and nothing is computed twice."""

from typing import Any

import numpy as np
import tvm
from tvm import relax
from tvm_ffi import StructuralKey

from tvm_tile import ir
from tvm_tile.ir import Expr

from .dataflow import RESHAPES, op_name, writes_in_place
from .tensors import axes_of, count_of, dtype_of, is_known, is_same_shape, shape_of


def simplified(function: Any) -> Any:
    """TVM's own passes for this would merge two caches of zeros that are then written in place."""
    return relax.analysis.remove_all_unused(ir.rewrite(function, relax.DataflowBlock, _simplified))


def mutable_variables(block: Any) -> set[Expr]:
    """Those whose memory a later op or the caller may write, and which must so have their own."""
    found = set()
    for binding in reversed(block.bindings):
        var, value = binding.var, binding.value
        if not isinstance(var, relax.DataflowVar):
            found.add(var)
        shares_memory = op_name(value) in (None, *RESHAPES)
        if writes_in_place(value) or (var in found and shares_memory):
            found.update(relax.analysis.free_vars(value))
    return found


def _simplified(block: Any) -> Any:
    mutable, bindings = mutable_variables(block), []
    aliases: dict[Expr, Expr] = {}
    first_results: dict[Any, Expr] = {}
    permutations: dict[Expr, Expr] = {}
    for binding in block.bindings:
        var, value = binding.var, binding.value
        if any(each in aliases for each in relax.analysis.free_vars(value)):
            value = ir.substitute(value, aliases)
        if not isinstance(binding, relax.VarBinding):
            bindings.append(relax.MatchCast(var, value, binding.ty))
            continue
        value = _shortened(value, permutations)
        if op_name(value) == "permute_dims" and var not in mutable and is_known(var):
            permutations[var] = value
        if writes_in_place(value):
            first_results.clear()
            permutations.clear()
        elif var not in mutable:
            same = _same_value(var, value)
            if same is None and op_name(value) is not None and "call_" not in str(op_name(value)):
                same = first_results.setdefault(_key(value), var)
            if same is not None and not same.same_as(var):
                aliases[var] = same
                continue
        bindings.append(relax.VarBinding(var, value))
    return relax.DataflowBlock(bindings)


def _shortened(value: Expr, permutations: dict[Expr, Expr]) -> Expr:
    """The same value, with one permutation for two, and with no use of a tensor for its shape alone."""
    name = op_name(value)
    if name == "permute_dims" and value.args[0] in permutations:
        first = permutations[value.args[0]]
        shorter = relax.op.permute_dims(first.args[0], [axes_of(first)[axis] for axis in axes_of(value)])
    elif name in ("full_like", "zeros_like", "ones_like") and is_known(value):
        fill = getattr(relax.op, name.removesuffix("_like"))
        shorter = fill(shape_of(value), *value.args[1:], dtype_of(value))
    else:
        return value
    return relax.BlockBuilder().normalize(shorter)


def _same_value(var: Expr, value: Expr) -> Expr | None:
    """What can stand for `var` with no op."""
    name = op_name(value)
    if isinstance(value, ir.Var | tvm.ir.Constant | relax.Tuple):
        is_flat = not isinstance(value, relax.Tuple) or all(map(is_known, value.fields))
        return value if is_flat and ir.same(var.ty, value.ty) else None
    if isinstance(value, relax.TupleGetItem) and isinstance(value.tuple_value, relax.Tuple):
        return value.tuple_value.fields[value.index]
    if name == "shape_to_tensor" and value.args[0].ty.values is not None:
        sizes = list(map(ir.constant, value.args[0].ty.values))
        return None if None in sizes else relax.const(np.array(sizes, "int64"))
    if name == "permute_dims" and is_known(var) and axes_of(value) == sorted(axes_of(value)):
        return value.args[0]
    if name in ("astype", "broadcast_to", *RESHAPES) and is_known(var) and is_known(value.args[0]):
        x = value.args[0]
        return x if dtype_of(x) == dtype_of(var) and is_same_shape(shape_of(x), shape_of(var)) else None
    return None


def _key(value: Expr) -> Any:
    """Equal for equal values. It does not read large constants."""
    if isinstance(value, ir.Call):
        return op_name(value), StructuralKey([value.attrs, value.ty]), *map(_key, value.args)
    if isinstance(value, relax.Tuple):
        return tuple(map(_key, value.fields))
    if isinstance(value, tvm.ir.GenericConst) and is_known(value):
        is_number = count_of(value) == 1
        return (dtype_of(value), value.ty.ndim, value.value.numpy().tobytes()) if is_number else value
    return value if isinstance(value, ir.Var) else StructuralKey(value)
