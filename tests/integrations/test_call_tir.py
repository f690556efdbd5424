"""A user's kernels under `relax.call_tir`, in TVM's own pipelines, and whole executables in the simulator."""

import numpy as np
import pytest
import tvm
from tvm import relax
from tvm.script import ir as I
from tvm.script import relax as R
from tvm.script import tirx as T

import tvm_tile as tt

CUDA = tvm.target.Target({"kind": "cuda", "arch": "sm_80"})


@pytest.fixture(scope="module")
def model():
    @I.ir_module(s_tir=True)
    class Model:
        @T.prim_func(s_tir=True, private=True)
        def gram(a: T.handle, c: T.handle):
            n = T.int64()
            A, C = T.match_buffer(a, (n, 32), "float16"), T.match_buffer(c, (n, n), "float32")
            for x, y in tt.grid((n + 31) // 32, (n + 31) // 32):
                sums = tt.Tile((32, 32))
                rows = tt.Query(tt.Strided(A, (x * 32, 0), (32, 32)))
                sums.add_product(rows, tt.Key(tt.Strided(A, (y * 32, 0), (32, 32))))
                sums.store(tt.Strided(C, (x * 32, y * 32), (32, 32)))

        @R.function
        def main(x: R.Tensor(("n", 32), "float16")):
            n = T.int64()
            with R.dataflow():
                gram = R.call_tir(Model.gram, (R.negative(x),), R.Tensor((n, n), "float32"))
                twice = R.add(gram, gram)
                flat = R.reshape(twice, (n * n,))
                R.output(gram, flat)
            return gram, (flat, R.shape([n + 1]))

    return Model


def check(results, x):
    gram, (flat, shape) = results
    expected = x.astype("float64") @ x.T
    np.testing.assert_array_equal(np.from_dlpack(gram), expected)
    np.testing.assert_array_equal(np.from_dlpack(flat), 2 * expected.ravel())
    assert tuple(shape) == (len(x) + 1,)


def integers(n):
    return np.random.default_rng(n).integers(-3, 4, (n, 32)).astype("float16")


@pytest.mark.parametrize("fuses", [False, True])
def test_on_the_cpu(model, fuses):
    target = tvm.target.Target("llvm")
    pipeline = relax.get_default_pipeline(target) if fuses else "default"
    main = relax.VirtualMachine(tvm.compile(model, target, relax_pipeline=pipeline), tvm.cpu())["main"]
    check(main(tvm.runtime.tensor(integers(37))), integers(37))
    assert "op_pattern" not in model["gram"].attrs


def test_in_the_simulator(model):
    executable = tvm.compile(model, CUDA)
    loaded = tt.sim.load(executable)
    for x in integers(37), integers(10)[::-2], integers(0):
        check(loaded["main"](x), x)
    assert [each.tensor_core_flops > 0 for each in loaded.launches[:3]] == [False, True, False]

    assert np.isnan(tt.sim.load(executable, blocks=[0])["main"](integers(37))[0][-1, -1])
    with pytest.raises(KeyError, match="no Relax function 'gram'"):
        loaded["gram"]
    with pytest.raises(ValueError, match="float32"):
        loaded["main"](integers(3).astype("float32"))
    with pytest.raises(tt.sim.KernelError, match="trap"):
        tt.sim.load(executable, ptx=loaded.ptx.replace("ret;", "trap;"))["main"](integers(3))
