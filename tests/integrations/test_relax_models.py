"""A tiny model of each family, from its export to the simulator."""

import io

import numpy as np
import pytest
import tvm

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")

import tvm_tile as tt
from tests.integrations.machines import kernels
from tvm_tile.relax import DispatchTileKernels
from tvm_tile.relax.torch import from_exported_program

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore")]

HOPPER = tvm.target.Target({"kind": "cuda", "arch": "sm_90a"})
SIZES = {"hidden_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 96}


class FirstOutput(torch.nn.Module):
    def __init__(self, config, part=""):
        super().__init__()
        torch.manual_seed(0)
        whole = transformers.AutoModel.from_config(config, attn_implementation="eager")
        self.model = whole.get_submodule(part).eval()
        # Biases start as zeros and scales as ones, which would hide their loss.
        for vector in (each for each in self.parameters() if each.ndim == 1):
            torch.nn.init.uniform_(vector, 0.5, 1.5)

    def forward(self, *inputs):
        return self.model(*inputs)[0]


def check_on_hopper(mod, model, inputs, tolerance):
    mod = DispatchTileKernels()(mod)
    names = kernels(mod)
    assert "tt_attention" in names and names.count("tt_layer_norm") == 3
    assert "tt_matmul_bias_gelu" in names and "tt_softmax" not in names
    run = tt.sim.load(tvm.compile(mod, HOPPER))
    result = run(*(each.numpy() for each in inputs))
    with torch.no_grad():
        exact = model.double()(*(x.double() if x.is_floating_point() else x for x in inputs))
    np.testing.assert_allclose(np.reshape(result, exact.shape), exact, atol=tolerance * exact.abs().max())
    return run.launches


def test_bert_from_onnx():
    onnx = pytest.importorskip("onnx")
    from tvm_tile.relax.onnx import from_onnx

    model, file = FirstOutput(transformers.BertConfig(vocab_size=99, **SIZES)).eval(), io.BytesIO()
    tokens, mask = torch.randint(99, (3, 20)), (torch.arange(20) < torch.tensor([[20], [7], [0]])).long()
    torch.onnx.export(model, (tokens, mask), file, dynamo=False, opset_version=14)
    mod = from_onnx(onnx.load_from_string(file.getvalue()))
    check_on_hopper(mod, model, (tokens, mask), 1e-5)


WHISPER = {"d_model": 64, "num_mel_bins": 8, "max_source_positions": 20, "encoder_ffn_dim": 96}
HEADS = {
    f"{side}_{name}": n
    for side in ("encoder", "decoder")
    for name, n in (("layers", 1), ("attention_heads", 2))
}
ENCODERS = {
    "DINOv2": (transformers.Dinov2Config(image_size=40, patch_size=8, **SIZES), "", (2, 3, 32, 32)),
    "Whisper": (transformers.WhisperConfig(**WHISPER, **HEADS), "encoder", (2, 8, 40)),
}


@pytest.mark.long
@pytest.mark.parametrize("dtype, tolerance", [(torch.float32, 1e-5), (torch.float16, 4e-3)])
@pytest.mark.parametrize("family", ENCODERS)
def test_an_encoder_from_pytorch(family, dtype, tolerance):
    config, part, shape = ENCODERS[family]
    model, x = FirstOutput(config, part).to(dtype), torch.randn(shape, dtype=dtype)
    with torch.no_grad():
        mod = from_exported_program(torch.export.export(model, (x,)))
    launches = check_on_hopper(mod, model, (x,), tolerance)
    assert any(each.tensor_core_flops for each in launches) == (dtype == torch.float16)
