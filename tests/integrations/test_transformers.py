"""Models of Hugging Face Transformers, beside the attention implementations that it ships."""

from contextlib import suppress
from unittest import mock

import pytest

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")

from transformers import masking_utils
from transformers.integrations.sdpa_attention import sdpa_attention_forward

import tvm_tile as tt
from tests.integrations import model_sweep
from tests.integrations.tensors import numpy, random
from tests.integrations.tiny_models import tiny_config, tiny_model
from tests.references.attention import check_attention
from tvm_tile.torch.masks import LazyMask
from tvm_tile.transformers import attention_forward, make_mask, register

pytestmark = pytest.mark.slow
NAME = register()
PROMPTS = ["The capital of France is", "A tensor core multiplies small matrices, and so a kernel has to"]


@pytest.fixture(autouse=True)
def no_grad():
    with torch.no_grad():
        yield


@pytest.fixture(scope="module")
def pretrained():
    for name in ("HuggingFaceTB/SmolLM2-135M-Instruct", "distilbert/distilgpt2"):
        with suppress(OSError):
            tokenizer = transformers.AutoTokenizer.from_pretrained(name, padding_side="left")
            tokenizer.pad_token = tokenizer.eos_token
            return tokenizer, transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    pytest.skip("no pretrained model could be downloaded")


@pytest.mark.parametrize("prompts", [PROMPTS, PROMPTS[:1]], ids=["padded", "alone"])
def test_a_pretrained_model_generates_the_same_tokens(pretrained, prompts):
    tokenizer, model = pretrained
    batch = tokenizer(prompts, return_tensors="pt", padding=True)
    assert batch.attention_mask.all() == (len(prompts) == 1)
    options = {"max_new_tokens": 10, "min_new_tokens": 10, "do_sample": False, "use_cache": True}
    model.set_attn_implementation("sdpa")
    expected = model.generate(**batch, **options)
    model.set_attn_implementation(NAME)
    with mock.patch.object(LazyMask, "attend", autospec=True, side_effect=LazyMask.attend) as spy:
        assert model.generate(**batch, **options).tolist() == expected.tolist()
    assert spy.call_count == 10 * model.config.num_hidden_layers


@pytest.fixture(scope="module")
def layer(pretrained):
    """What a middle layer's attention is given for a padded batch, as long as several tiles."""
    tokenizer, model = pretrained
    seen = []

    def record(module, q, k, v, mask, **options):
        seen.append((module, q.half(), k.half(), v.half(), mask, options))
        return sdpa_attention_forward(module, q, k, v, mask, **options)

    transformers.AttentionInterface.register("record", record)
    transformers.AttentionMaskInterface.register("record", masking_utils.eager_mask)
    model.set_attn_implementation("record")
    with torch.no_grad():
        model.base_model(**tokenizer([". ".join(PROMPTS * 4), PROMPTS[1]], return_tensors="pt", padding=True))
    return seen[len(seen) // 2]


@pytest.mark.parametrize("engine", ["wmma", "mma", "wgmma"])
def test_a_layers_activations_on_each_tensor_core_engine(layer, engine):
    module, q, k, v, mask, options = layer
    with tt.simulate("sm_90a") as simulation:
        out, _ = attention_forward(module, q, k, v, mask, engine=engine, **options)
    assert simulation.launches[0].tensor_core_flops
    check_attention(
        numpy(out.transpose(1, 2)), *map(numpy, (q, k, v)), mask=numpy(mask), scale=options["scaling"]
    )


SIZES = {
    "vocab_size": 50,
    "hidden_size": 64,
    "intermediate_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "initializer_range": 0.3,
}
DECODER = {**SIZES, "num_key_value_heads": 2, "head_dim": 16}


def small(kind, sizes, implementation, auto=transformers.AutoModel):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, **sizes)
    return auto.from_config(config, attn_implementation=implementation).eval()


# Each has the kernel's calls in one forward pass without padding, and how many of them have a dense mask.
MECHANISMS = {
    "grouped heads": ("causal", "llama", 4, 0),
    "window and softcap": ("causal", "gemma2", 4, 0),
    "sinks": ("causal", "gpt_oss", 4, 0),
    "writes into its mask": ("causal", "deepseek_v4", 4, 4),
    "slices its mask, and has heads of 512": ("causal", "gemma4_text", 4, 0),
    "causal without the interface": ("causal", "bloom", 0, 0),
    "a table of attention classes": ("causal", "gpt_neo", 0, 0),
    "encoder": ("masked", "bert", 4, 0),
    "encoder without the interface": ("masked", "mpnet", 0, 0),
    "position bias": ("seq2seq", "t5", 12, 12),
    "a causal layer that says it is not": ("seq2seq", "pegasus_x", 8, 0),
}


@pytest.mark.parametrize("case", MECHANISMS)
def test_a_model_equals_eager(case):
    task, kind, calls, dense_calls = MECHANISMS[case]
    outcome = model_sweep.compare(task, kind)
    assert outcome.verdict == "equal", outcome.detail
    assert {"plain", "right", "left", "switched"} <= outcome.errors.keys()
    assert task == "masked" or model_sweep.GENERATE.keys() <= outcome.errors.keys()
    assert (outcome.calls, outcome.dense_calls, outcome.is_sensitive) == (calls, dense_calls, calls > 0)


def test_the_sweep_sees_a_wrong_mask():
    with mock.patch("tvm_tile.transformers.make_mask", masking_utils.sdpa_mask):
        assert model_sweep.compare("causal", "bloom").verdict == "wrong"
    register()


def test_a_model_without_the_interface_says_so():
    with mock.patch.object(transformers.logging.get_logger("transformers"), "warning_once") as warn:
        small("llama", DECODER, NAME)
        assert not warn.called
        tiny_model("causal", tiny_config("causal", "bloom"), NAME)
    assert "bloom does not call" in warn.call_args.args[0]


def test_a_mask_is_never_made_for_a_model_that_only_passes_it_on():
    model = small("mistral", DECODER | {"sliding_window": 4}, NAME, transformers.AutoModelForCausalLM)
    tokens = torch.arange(3, 21).view(2, 9)
    with (
        mock.patch.object(LazyMask, "materialize", side_effect=AssertionError),
        mock.patch.object(masking_utils, "sdpa_mask", side_effect=AssertionError),
    ):
        for cache in "dynamic", "static":
            model.generate(tokens, attention_mask=tokens > 5, max_new_tokens=2, cache_implementation=cache)
        with torch.enable_grad():
            model(tokens, attention_mask=tokens < 19, labels=tokens).loss.backward()


MASK_FUNCTIONS = {
    "causal": masking_utils.causal_mask_function,
    "bidirectional": masking_utils.bidirectional_mask_function,
    "behind": masking_utils.sliding_window_causal_mask_function(3),
    "around": masking_utils.sliding_window_bidirectional_mask_function(2),
}


@pytest.mark.parametrize("kind", MASK_FUNCTIONS)
@pytest.mark.parametrize("offsets", [(0, 0), (3, 0), (7, 4), (torch.tensor(1), 0)], ids=str)
def test_a_lazy_mask_is_transformers_own_when_read(kind, offsets):
    arguments = {"batch_size": 2, "q_length": 5, "kv_length": 8, "mask_function": MASK_FUNCTIONS[kind]}
    arguments |= {"q_offset": offsets[0], "kv_offset": offsets[1], "attention_mask": random(2, 12) > -0.5}
    assert torch.equal(make_mask(**arguments), masking_utils.eager_mask(**arguments))


@pytest.mark.parametrize("side", ["left", "right"])
def test_long_padding_in_two_layers(side):
    """On the left it goes by a block map, which the second layer reuses. Gradients go by lengths."""
    q, k = (random(2, heads, 200, 16, seed=heads).requires_grad_() for heads in (4, 2))
    is_token = torch.arange(200) < torch.tensor([[70], [200]])
    arguments = {"batch_size": 2, "q_length": 200, "kv_length": 200}
    arguments["attention_mask"] = is_token.flip(1) if side == "left" else is_token
    mask, attend = make_mask(**arguments), torch.nn.functional.scaled_dot_product_attention
    with torch.set_grad_enabled(side == "right"):
        expected = attend(q, k, k, masking_utils.eager_mask(**arguments), enable_gqa=True)
        for _ in range(2):
            out = attention_forward(None, q, k, k, mask)[0].transpose(1, 2)
            torch.testing.assert_close(out, expected)
    if side == "right":
        ours, eager = (torch.autograd.grad(each, (q, k), random(*q.shape)) for each in (out, expected))
        torch.testing.assert_close(ours, eager, rtol=1e-4, atol=1e-4)
    assert mask.dense is None


@pytest.mark.parametrize("kind", ["left padding", "window"])
def test_dead_blocks_cost_no_products(kind):
    q, sizes = random(1, 1, 512, 16).half(), {"batch_size": 1, "q_length": 512, "kv_length": 512}
    narrowing = {"attention_mask": torch.arange(512)[None] > 400}
    if kind == "window":
        narrowing = {"mask_function": masking_utils.sliding_window_bidirectional_mask_function(8)}
    mask = make_mask(**sizes, **narrowing)
    with tt.simulate("sm_80") as simulation:
        out, _ = attention_forward(None, q, q, q, mask)
    dense_flops = 4 * 512 * 512 * 16
    assert 0 < sum(each.tensor_core_flops for each in simulation.launches) <= dense_flops / 2
    dense = masking_utils.eager_mask(**sizes, **narrowing)
    check_attention(numpy(out.transpose(1, 2)), *[numpy(q)] * 3, mask=numpy(dense))


def test_a_causal_mask_keeps_what_is_written_into_it():
    q, mask = random(1, 2, 5, 16), make_mask(batch_size=1, q_length=5, kv_length=5)
    mask[0, 0][4, :2] = -torch.inf
    keeps = torch.ones(5, 5, dtype=torch.bool).tril()
    keeps[4, :2] = False
    expected = torch.nn.functional.scaled_dot_product_attention(q, q, q, keeps)
    torch.testing.assert_close(attention_forward(None, q, q, q, mask)[0], expected.transpose(1, 2))


def test_a_causal_mask_is_dense_to_code_that_reads_its_memory():
    q, mask = random(1, 2, 5, 16), make_mask(batch_size=1, q_length=5, kv_length=5)
    expected = torch.nn.functional.scaled_dot_product_attention(q, q, q, is_causal=True)
    torch.testing.assert_close(tt.attention(q, q, q, mask=mask), expected)


def eager_attention_forward(module, query, key, value, mask, **options):
    attend = torch.nn.functional.scaled_dot_product_attention
    return attend(query, key, value, is_causal=module.masks_itself).transpose(1, 2), None


class Flagged(torch.nn.Module):
    is_causal = True

    def forward(self, x, name):
        attend = transformers.AttentionInterface().get_interface(name, eager_attention_forward)
        return attend(self, x, x, x, None)[0]


@pytest.mark.parametrize("masks_itself", [False, True])
def test_a_layer_that_says_it_is_causal_and_has_no_mask(masks_itself):
    layer, x = Flagged(), random(1, 2, 5, 16)
    layer.masks_itself = masks_itself
    torch.testing.assert_close(layer(x, NAME), layer(x, "eager"))


def test_a_name_that_models_would_misread():
    with pytest.raises(ValueError, match="must not contain 'flash'"):
        register("my_flash")


@pytest.mark.parametrize("options", [{"cache_implementation": "static"}, {"prefill_chunk_size": 4}], ids=str)
def test_caches_that_are_longer_than_the_queries(options):
    options |= {
        "max_new_tokens": 3,
        "do_sample": False,
        "output_logits": True,
        "return_dict_in_generate": True,
    }
    models = (small("llama", DECODER, name, transformers.AutoModelForCausalLM) for name in ("eager", NAME))
    eager, ours = (model.generate(torch.arange(3, 12)[None], **options).logits for model in models)
    torch.testing.assert_close(ours, eager, rtol=1e-4, atol=1e-4)


def test_a_compiled_model_in_inference_mode():
    tokens = torch.arange(18).view(2, 9)
    batch = {"input_ids": tokens, "attention_mask": tokens > 2, "use_cache": False}
    sizes = DECODER | {"sliding_window": 4}
    compiled = torch.compile(small("mistral", sizes, NAME), fullgraph=True, backend="aot_eager")
    with torch.inference_mode():
        ours, eager = (
            model(**batch).last_hidden_state for model in (compiled, small("mistral", sizes, "eager"))
        )
    torch.testing.assert_close(ours, eager, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("part", ["model", "layers"])
def test_compiled_code_needs_no_dense_causal_mask(part):
    tokens, model = torch.arange(18).view(2, 9), small("llama", DECODER, NAME)
    for each in [model] if part == "model" else model.layers:
        each.compile(fullgraph=True, backend="aot_eager")
    with torch.profiler.profile(record_shapes=True) as profile:
        ours = model(tokens, use_cache=part == "model").last_hidden_state
    # Tracing calls the op too, so there may be more than one call for each layer.
    calls = [event.input_shapes for event in profile.events() if event.name.startswith("tvm_tile::attention")]
    assert len(calls) >= 2 and all(sum(map(bool, shapes)) == 3 for shapes in calls)  # Only q, k and v.
    eager = small("llama", DECODER, "eager")(tokens).last_hidden_state
    torch.testing.assert_close(ours, eager, rtol=1e-4, atol=1e-4)


def test_a_sink_for_each_query():
    q, k, sinks = torch.randn(1, 2, 5, 16), torch.randn(1, 2, 9, 16), torch.randn(1, 2, 5, 1)
    weights = torch.cat([q @ k.mT / 4, sinks], -1).softmax(-1)[..., :-1]
    out, _ = attention_forward(None, q, k, k, None, is_causal=False, sinks=sinks)
    torch.testing.assert_close(out, (weights @ k).transpose(1, 2))


@pytest.mark.parametrize(
    ("kind", "dtype", "atol", "rtol"),
    [
        ("llama", torch.float32, 2e-5, 1e-4),
        # This model magnifies rounding: in float32, eager's own gradients are off by 1e-4.
        pytest.param("gpt_oss", torch.float64, 1e-12, 1e-12, marks=pytest.mark.long),
    ],
)
def test_a_models_gradients_equal_eagers(kind, dtype, atol, rtol):
    tokens = torch.arange(18).view(2, 9)
    padding = None if kind == "llama" else tokens > 2  # The padding's rows keep no key.

    def gradients(implementation):
        model = small(kind, DECODER, implementation, transformers.AutoModelForCausalLM).train().to(dtype)
        model.set_experts_implementation("eager")  # The grouped product has no float64.
        with torch.enable_grad():
            model(tokens, attention_mask=padding, labels=tokens).loss.backward()
        return [each.grad for each in model.parameters()]

    torch.testing.assert_close(gradients(NAME), gradients("eager"), atol=atol, rtol=rtol)


def test_a_layer_in_training_has_dropout():
    q = torch.ones(1, 2, 5, 16)
    assert not attention_forward(None, q, q, q, None, is_causal=False, dropout=1.0)[0].any()


def test_what_the_kernels_lack_is_an_error():
    with pytest.raises(NotImplementedError, match="output_attentions"):
        small("bert", SIZES, NAME)(torch.arange(9)[None], output_attentions=True)
