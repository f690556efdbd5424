"""Compare a tensorized function with what stock TVM makes of the same function on the CPU."""

import numpy as np
import tvm
from tvm import te, tirx

import tvm_tile as tt
from tvm_tile import ir
from tvm_tile.runtime import Runner


def function_of(*tensors):
    return te.create_prim_func(list(tensors))


def small_integers(func, seed=0, **sizes):
    """An array for each parameter. Their products and sums are exact in any order, even in float16."""
    random = np.random.default_rng(seed)

    def size(extent):
        values = {var: ir.cast(ir.dtype_of(var), sizes[var.name]) for var in ir.collect(extent, ir.Var)}
        return ir.constant(ir.substitute(extent, values))

    def array(param):
        dtype = ir.dtype_of(param)
        return random.integers(0 if dtype[0] == "u" else -2, 3, [*map(size, param.shape)]).astype(dtype)

    return [array(param) for param in func.params]


def stock_results(func, arrays):
    tensors = [tvm.runtime.tensor(each) for each in arrays]
    module = tirx.build(func, target=Runner("cpu").target)
    module(*tensors)
    return [each.numpy() for each in tensors]


def check(run, func, sizes=({},), engine=True):
    """`func` tensorized, once it has given stock TVM's results exactly at each of `sizes`."""
    rewritten = tt.tensorize(func, run.target, engine=run.engine if engine else None)
    built = run.build(rewritten)
    for each in sizes:
        arrays = small_integers(func, **each)
        expected = stock_results(func, arrays)
        built(*arrays)
        for param, got, wanted in zip(func.params, arrays, expected, strict=True):
            np.testing.assert_array_equal(got, wanted, err_msg=param.name)
    return rewritten


def calls_in(func):
    return [each for each in ir.collect(func.body, ir.Call) if each.op == tvm.ir.Op.get("tt.compute")]
