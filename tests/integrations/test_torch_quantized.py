"""Quantised weights in `tvm_tile.torch.matmul`, and the gradient that they pass to their input."""

import pytest

torch = pytest.importorskip("torch")

import torch.nn.functional as F

import tvm_tile as tt
import tvm_tile.torch as ttt
from tests.integrations.tensors import check, random
from tests.integrations.test_row_backward import compiled
from tests.integrations.test_torch_gradients import check_gradients, leaves
from tests.integrations.test_torch_ops import Calls
from tests.references import normal
from tests.schedules.marks import every_engine
from tests.tolerance import assert_close
from tvm_tile.schedules import QuantizedMatmulBackward


@every_engine
def test_the_backward_kernel(run, engine):
    bits, group, dtype = (8, None, "bfloat16") if engine in ("wgmma", "simt") else (4, 32, "float16")
    weights, dc = tt.quantize(normal(0, 200, 72, dtype=dtype), bits, group), normal(1, 2, 9, 72, dtype=dtype)
    matrix = weights.dequantize().T
    result = run(tt.array_call(QuantizedMatmulBackward), dc, *weights)
    exact = dc.astype("float64") @ matrix.astype("float64")
    assert_close(result, exact, exact.astype(dtype))


@pytest.mark.parametrize(
    "arch", [pytest.param("sm_80", marks=pytest.mark.long), pytest.param("sm_90a", marks=pytest.mark.slow)]
)
def test_the_default_plan_does_not_spill(arch):
    weights, dc = tt.quantize(normal(0, 256, 256)), normal(1, 512, 256)
    (kernel,) = compiled(arch, tt.array_call(QuantizedMatmulBackward), dc, *weights)
    assert not kernel.spill_bytes and not kernel.warnings


class Lora(torch.nn.Module):
    def __init__(self, weights):
        super().__init__()
        self.packed, self.scales = torch.nn.Buffer(weights.packed), torch.nn.Buffer(weights.scales)

    def forward(self, x, bias, down, up):
        weights = tt.QuantizedWeights(self.packed, self.scales, x.shape[-1], None)
        return ttt.matmul(x, weights, bias, "relu") + x @ down @ up


@pytest.mark.slow
@pytest.mark.parametrize("mode", ["eager", "compiled", "exported"])
def test_lora(mode):
    weights = tt.quantize(random(40, 24), group=None)
    inputs, layer = leaves((2, 3, 40), (24,), (40, 2), (2, 24), dtype=torch.float32), Lora(weights)
    if mode == "compiled":
        layer = torch.compile(layer, fullgraph=True, backend="aot_eager")
    if mode == "exported":
        layer = torch.export.export(layer, tuple(inputs)).module()

    def plain(x, bias, down, up):
        return F.relu(x @ weights.dequantize().to(x.dtype) + bias) + x @ down @ up

    check(layer(*inputs), plain, *inputs)
    check_gradients(layer, plain, *inputs)


@pytest.mark.long
@pytest.mark.parametrize("shape", [(3, 20), (20,)])
def test_gradcheck_and_opcheck(shape):
    weights, inputs = tt.quantize(random(20, 5, dtype=torch.float64), 8, 16), leaves(shape, (5,))
    assert torch.autograd.gradcheck(lambda x, bias: ttt.matmul(x, weights, bias, "gelu"), inputs)
    with Calls() as calls:
        ttt.matmul(inputs[0], weights).sum().backward()
    for op, args in calls.seen:
        if op.namespace == "tvm_tile":
            torch.library.opcheck(op, args)


def test_what_is_refused():
    weights, x = tt.quantize(random(40, 24), group=None), random(2, 3, 40)
    with pytest.raises(ValueError, match="do not apply to quantised"):
        ttt.matmul(x, weights, scale_a=x[..., :1])
    with pytest.raises(TypeError, match="cannot take prepacked"):
        ttt.matmul(x, tt.prepack(random(40, 24)))
    weights.scales.requires_grad_()
    with pytest.raises(NotImplementedError, match="no gradient for scales"):
        ttt.matmul(x, weights, x[0, 0, :24], "relu").sum().backward()
