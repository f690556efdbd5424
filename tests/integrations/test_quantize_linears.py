"""`quantize_linears`, beside the same model with its weights rounded."""

import copy

import pytest

torch = pytest.importorskip("torch")

from torch import nn

import tvm_tile as tt
from tests.integrations.compiled import Compiled
from tests.integrations.tensors import random
from tvm_tile.torch import QuantizedLinear, quantize_linears

WIDTH = 144  # No multiple of the group.
X = random(2, 3, WIDTH)


def mlp(seed=0):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(WIDTH, 40), nn.GELU(), nn.Linear(40, 24, bias=False))


def rounded(model):
    for each in model.modules():
        if type(each) is nn.Linear:
            each.weight.data = tt.quantize(each.weight.detach().T).dequantize().T.contiguous()
    return model


def test_results_and_gradients_in_eager_mode_and_compiled():
    def results(model):
        x = X.clone().requires_grad_()
        y = model(x)
        return y, torch.autograd.grad(y.square().sum(), [x, *(p for p in model.parameters() if p.ndim == 1)])

    model, expected = quantize_linears(mlp()), results(rounded(mlp()))
    torch.testing.assert_close(results(model), expected)
    compiled = Compiled(model, fullgraph=True)
    with torch.no_grad():
        torch.testing.assert_close(compiled(X), expected[0])
    assert compiled.calls == "QUANTIZED_MATMUL QUANTIZED_MATMUL"
    torch.testing.assert_close(
        torch.autograd.grad(compiled(X).square().sum(), model[0].bias), expected[1][1:]
    )


@torch.no_grad()
def test_it_is_saved_copied_and_cast_as_any_module():
    model, other = quantize_linears(mlp()), quantize_linears(mlp(seed=1))
    other.load_state_dict(model.state_dict())
    assert torch.equal(other(X), model(X))
    wide = copy.deepcopy(model).to(torch.float64)
    torch.testing.assert_close(wide(X.double()).float(), model(X))
    assert (wide[0].weight.dtype, model[0].weight.shape) == (torch.float64, (40, WIDTH))
    torch.testing.assert_close(model[0].weight + 0, rounded(mlp())[0].weight)


def test_what_is_shared_and_what_is_left():
    names = "head", "tied", "hooked", "skipped"
    model = nn.ModuleDict({name: nn.Linear(16, 16) for name in names})
    model.update({"again": model.head, "table": nn.Embedding(16, 16), "own": nn.MultiheadAttention(16, 2)})
    model.tied.weight = model.head.weight = model.table.weight
    model.hooked.register_forward_hook(lambda *_: None)
    before = model.table.weight.clone()
    quantize_linears(model, skip=["skipped"])
    assert [name for name, x in model.named_modules() if type(x) is QuantizedLinear] == ["head", "tied"]
    assert model.again is model.head and model.tied.packed is model.head.packed
    assert torch.equal(model.table.weight, before)
    with pytest.raises(AttributeError, match="tie it before"):
        model.head.weight = model.table.weight


def test_an_error_names_the_layer_and_changes_nothing():
    model = mlp()
    model[2].weight.data[0, 0] = torch.nan
    with pytest.raises(ValueError, match=r"finite\s+The layer is 2"):
        quantize_linears(model)
    assert type(model[0]) is nn.Linear
    with pytest.raises(TypeError, match="in place"):
        quantize_linears(model[0])
