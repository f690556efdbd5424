"""The backward kernels of softmax and the norms, against PyTorch's autograd."""

import numpy as np
import pytest

torch = pytest.importorskip("torch")

import torch.nn.functional as F
import tvm

import tvm_tile as tt
from tests.integrations.tensors import numpy
from tests.references import normal
from tests.tolerance import assert_close
from tvm_tile.runtime import Runner, trace
from tvm_tile.schedules import LayerNormBackward, RmsNormBackward, RowPlan, SoftmaxBackward

softmax, rms_norm, layer_norm = map(tt.array_call, (SoftmaxBackward, RmsNormBackward, LayerNormBackward))
both = pytest.mark.parametrize("engine", [pytest.param("simt", marks=pytest.mark.slow), "cpu"])


def check(results, forward, dy, *inputs):
    def gradients(dtype):
        given, *leaves = (torch.tensor(x.astype("float64")).to(dtype) for x in (dy, *inputs))
        leaves = [each.requires_grad_() for each in leaves]
        return map(numpy, torch.autograd.grad(forward(*leaves), leaves, given))

    plain = gradients(getattr(torch, dy.dtype.name))
    for each in zip(results, gradients(torch.float64), plain, strict=True):
        assert_close(*each)


def check_layer_norm(run, x, dy, eps=1e-5, **options):
    weight, bias = normal(2, 2, x.shape[-1], dtype=x.dtype)
    results = run(layer_norm, x, dy, weight, eps, return_dweight=True, return_dbias=True, **options)
    check(results, lambda x, *affine: F.layer_norm(x, x.shape[-1:], *affine, eps), dy, x, weight, bias)


@both
@pytest.mark.parametrize(("dtype", "shape", "axis"), [("float16", (5, 200), -1), ("bfloat16", (2, 37, 9), 1)])
def test_softmax(run, dtype, shape, axis):
    x, dy = normal(0, 2, *shape, dtype=dtype)
    x[1, 3:] = -np.inf
    check([run(softmax, run(tt.softmax, x, axis), dy, axis)], lambda x: x.softmax(axis), dy, x)


@both
def test_rms_norm_of_rows_that_lie_in_two_orders(run):
    x, dy = normal(0, 21, 3, 72, dtype="bfloat16").swapaxes(0, 1), normal(1, 3, 21, 72, dtype="bfloat16")
    weight = normal(2, 72, dtype="bfloat16")
    results = run(rms_norm, x, dy, weight, 0.0, return_dweight=True)
    check(results, lambda x, weight: F.rms_norm(x, (72,), weight, 0.0), dy, x, weight)


@pytest.mark.parametrize(
    "engine", [pytest.param("simt", marks=pytest.mark.slow), pytest.param("cpu", marks=pytest.mark.long)]
)
def test_layer_norm_of_rows_that_no_block_holds(run, engine):
    x, dy = normal(0, 2, 3, 301, dtype="float32")
    check_layer_norm(run, x + 1000, dy, plan=RowPlan(engine, 2, 64, 1, 2, split=True))


@pytest.mark.slow
def test_blocks_take_several_turns_and_read_x_and_dy_once():
    run = Runner("simt", "sm_75", simulate=True)
    x, dy = normal(0, 2, 700, 512)
    check_layer_norm(run, x, dy)
    main, _ = run.launches
    # The weight is read for each row. The partial sums are two rows of float32 for each of 40 * 16 warps.
    assert main.global_bytes <= 4 * x.nbytes + 640 * (2 * 512 * 4) + 4096


@pytest.mark.parametrize("engine", ["cpu"])
def test_many_rows_and_none(run):
    check_layer_norm(run, *normal(0, 2, 1100, 19, dtype="float32"))
    check_layer_norm(run, *normal(0, 2, 0, 19, dtype="float32"))


def compiled(arch, function, *args, **options):
    target = {"kind": "cuda", "arch": arch}
    (traced,) = trace(target, function, *args, **options)
    return tt.report(tvm.build(traced, target=target)).kernels


@pytest.mark.slow
@pytest.mark.parametrize(
    ("arch", "dtype", "length"),
    [
        ("sm_90a", "float16", 8192),
        pytest.param("sm_90a", "float32", 65536, marks=pytest.mark.long),
        pytest.param("sm_90a", "float16", 65535, marks=pytest.mark.long),
        pytest.param("sm_90a", "float64", 32768, marks=pytest.mark.long),
        pytest.param("sm_80", "float64", 4095, marks=pytest.mark.long),
        pytest.param("sm_75", "bfloat16", 16384, marks=pytest.mark.long),
    ],
)
def test_the_widest_default_plans_do_not_spill(arch, dtype, length):
    x = np.empty((8, length), dtype)
    kernels = compiled(arch, layer_norm, x, x, x[0], return_dweight=True, return_dbias=True)
    assert not any(each.spill_bytes for each in (*kernels, *compiled(arch, softmax, x, x)))
