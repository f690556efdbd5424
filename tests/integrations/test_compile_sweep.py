"""Our backend of `torch.compile` on inputs that others chose: Transformers' models and PyTorch's samples."""

import copy
from functools import partial

import pytest

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")

from torch.utils._pytree import tree_leaves, tree_map_only

from tests.integrations import model_sweep, tiny_models
from tests.integrations.compiled import Compiled
from tests.integrations.tensors import random

pytestmark = pytest.mark.long


@pytest.fixture(autouse=True)
def fresh_dynamo():
    torch.compiler.reset()


def assert_alike(ours, eager):
    scale = max(float(each.detach().abs().max()) for each in tree_leaves(eager) if each is not None)
    torch.testing.assert_close(ours, eager, rtol=0, atol=model_sweep.TOLERANCE * scale)


def compare(eager, runs, trained):
    """Returns the calls of the compiled graphs."""
    model = copy.deepcopy(eager)
    model.forward = compiled = Compiled(model.forward)
    for run in runs:
        with torch.no_grad():
            assert_alike(run(model), run(eager))

    def gradients(model):
        torch.manual_seed(0)
        out = trained(model.train())
        (out * random(*out.shape)).sum().backward()
        return [each.grad for each in model.parameters()]

    assert_alike(gradients(model), gradients(eager))
    print(
        " ".join(
            f"{name}:{compiled.calls.split().count(name)}" for name in sorted(set(compiled.calls.split()))
        )
    )
    return compiled.calls


TEXT = {
    "llama": ("causal", "sdpa"),
    "gemma2": ("causal", "eager"),
    "gpt2": ("causal", "eager"),
    "qwen3_moe": ("causal", "sdpa"),
    "gpt_neo": ("causal", "eager"),
    "bloom": ("causal", "eager"),
    "bert": ("masked", "eager"),
    "modernbert": ("masked", "sdpa"),
    "deberta-v2": ("masked", "eager"),
    "t5": ("seq2seq", "eager"),
}


@pytest.mark.parametrize("kind", TEXT)
def test_a_text_model(kind):
    task, implementation = TEXT[kind]
    eager = tiny_models.tiny_model(task, tiny_models.tiny_config(task, kind, layers=2), implementation)
    runs = [model_sweep.FORWARD["left"]]
    if task != "masked":
        runs.append(model_sweep.GENERATE["generate-left"])
    if kind in ("llama", "gemma2", "gpt2"):
        runs.append(model_sweep.GENERATE["static-left"])
    assert "MATMUL" in compare(eager, runs, partial(model_sweep.forward, padding="left"))


SMALL = {"hidden_size": 64, "num_hidden_layers": 1, "num_attention_heads": 4, "intermediate_size": 32}
VISION = {
    "vit": {**SMALL, "image_size": 32, "patch_size": 8},
    "swin": {"image_size": 32, "embed_dim": 32, "depths": [2], "num_heads": [2], "window_size": 4},
    "resnet": {"embedding_size": 8, "hidden_sizes": [16], "depths": [1]},
    "convnext": {"num_stages": 1, "hidden_sizes": [16], "depths": [1]},
}


@pytest.mark.parametrize("kind", VISION)
def test_a_vision_model(kind):
    torch.manual_seed(0)
    eager = transformers.AutoModel.from_config(transformers.AutoConfig.for_model(kind, **VISION[kind])).eval()
    images = random(2, 3, 32, 32)

    def run(model, memory_format=torch.contiguous_format):
        return model(images.to(memory_format=memory_format)).last_hidden_state

    assert "CONV" in compare(eager, [run, partial(run, memory_format=torch.channels_last)], run)


OPS = "linear layer_norm rms_norm conv1d conv2d scaled_dot_product_attention matmul"


@pytest.mark.parametrize("name", OPS.split())
def test_pytorchs_samples_of_an_op(name):
    from torch.testing._internal.common_methods_invocations import op_db

    info = next(each for each in op_db if each.name in (name, f"nn.functional.{name}"))
    function = getattr(torch.nn.functional, name, None) or getattr(torch, name)
    samples = list(info.sample_inputs("cpu", torch.float32, requires_grad=True))
    taken = 0
    for n, sample in enumerate(samples[:: max(len(samples) // 16, 1)]):
        sample = sample.noncontiguous() if n % 2 else sample
        arguments = (sample.input, *sample.args), sample.kwargs
        torch.compiler.reset()
        compiled = Compiled(lambda args, kwargs: function(*args, **kwargs))

        def results(call, with_gradients):
            torch.manual_seed(0)
            given = tree_map_only(
                torch.Tensor,
                lambda x: x.detach().requires_grad_(with_gradients and x.requires_grad),
                arguments,
            )
            out = call(*given)
            inputs = [x for x in tree_leaves(given) if getattr(x, "requires_grad", False)]
            return out, inputs and torch.autograd.grad(out, inputs, random(*out.shape))

        for with_gradients in False, True:
            ours = results(compiled, with_gradients)
            eager = results(lambda args, kwargs: function(*args, **kwargs), with_gradients)
            torch.testing.assert_close(ours, eager, rtol=1e-4, atol=1e-3, equal_nan=True)
        taken += any(each.isupper() for each in compiled.calls.split())
    print(name, taken, "taken of", n + 1)
    assert taken
