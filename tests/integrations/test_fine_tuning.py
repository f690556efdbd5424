"""A pretrained model is fine-tuned on our ops, beside PyTorch's."""

import inspect
import json

import pytest

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")

from transformers.models.llama.modeling_llama import LlamaRMSNorm

import tvm_tile.torch as ttt
from tvm_tile.transformers import register

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
STEPS, BATCH, LENGTH = 20, 2, 24


def losses(implementation):
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
        model = transformers.AutoModelForCausalLM.from_pretrained(
            MODEL, dtype=torch.float32, attn_implementation=implementation
        ).train()
    except OSError:
        pytest.skip("the model could not be downloaded")
    # Four batches come round five times, so each loss depends on the earlier gradients.
    tokens = tokenizer(inspect.getdoc(json), return_tensors="pt").input_ids[0]
    batches = tokens[: 4 * BATCH * LENGTH].view(4, BATCH, LENGTH)
    optimizer, found = torch.optim.SGD(model.parameters(), lr=2e-3), []
    for step in range(STEPS):
        batch = batches[step % len(batches)]
        loss = model(batch, labels=batch, use_cache=False).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        found.append(loss.item())
    return found


@pytest.mark.long
def test_twenty_steps_follow_the_losses_of_sdpa(monkeypatch):
    """Attention, the linear layers and the norms are all ours."""
    expected = losses("sdpa")
    monkeypatch.setattr(torch.nn.Linear, "forward", lambda self, x: ttt.matmul(x, self.weight.T, self.bias))
    monkeypatch.setattr(
        LlamaRMSNorm, "forward", lambda self, x: ttt.rms_norm(x, self.weight, self.variance_epsilon)
    )
    found = losses(register())
    print("sdpa:", expected, "ours:", found, sep="\n")
    assert sum(expected[-4:]) < 0.9 * sum(expected[:4])
    assert found == pytest.approx(expected, abs=1e-4)
