"""Language models under `torch.compile`, beside eager mode and Inductor."""

import copy
import math
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from tvm_tile.torch import QuantizedLinear, quantize_linears

from .report import Call, Case

PROMPT = 128
"""Its tokens, which are also the cache's when the next token is timed."""
TEXT = Path(__file__).parents[2] / "LICENSE"
WINDOW = 512
"""The tokens that perplexity is measured on at a time."""


def _load(name: str) -> tuple[Any, torch.Tensor]:
    tokens = AutoTokenizer.from_pretrained(name)(" ".join(TEXT.read_text().split()), return_tensors="pt")
    return AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).eval(), tokens.input_ids


def _warmed(call: Call) -> Call:
    call()  # This one compiles.
    return call


def _prompt(model: Any, tokens: torch.Tensor) -> Call:
    """As `generate` reads one: it fills a cache, and takes the last logits."""
    return _warmed(lambda: model(tokens[:, :PROMPT], logits_to_keep=1).logits)


def _next_token(model: Any, eager: Any, tokens: torch.Tensor) -> Call:
    cache = eager(tokens[:, :PROMPT], logits_to_keep=1).past_key_values
    states = [(layer, layer.keys, layer.values) for layer in cache.layers]
    for _, keys, values in states:  # The length is symbolic, as it is from `generate`'s second token on.
        torch._dynamo.maybe_mark_dynamic(keys, 2)
        torch._dynamo.maybe_mark_dynamic(values, 2)

    def step() -> Any:
        for layer, keys, values in states:
            layer.keys, layer.values = keys, values
        return model(tokens[:, PROMPT : PROMPT + 1], cache=cache).logits

    return _warmed(step)


def _perplexity(model: Any, tokens: torch.Tensor) -> float:
    windows = tokens[0].unfold(0, WINDOW, WINDOW)[:, None]
    return math.exp(sum(float(model(each, labels=each).loss) for each in windows) / len(windows))


def _dequantized(model: Any) -> Any:
    """The same model with PyTorch's own layers, as a reference."""
    model = copy.deepcopy(model)
    for name, layer in list(model.named_modules()):
        if isinstance(layer, QuantizedLinear):
            plain = torch.nn.Linear(layer.in_features, layer.out_features, device="meta")
            plain.weight, plain.bias = torch.nn.Parameter(layer.weights.dequantize().T), layer.bias
            model.set_submodule(name, plain)
    return model


def compiled(title: str, name: str, goal: str = "") -> Iterator[Case]:
    torch.compiler.reset()
    eager, tokens = _load(name)
    ours = torch.compile(eager, backend="tvm_tile")
    peers = {"eager": eager, "Inductor": torch.compile(eager)}
    prompts = {peer: _prompt(model, tokens) for peer, model in peers.items()}
    yield Case(f"{title}, prompt of {PROMPT}", _prompt(ours, tokens), prompts, goal)
    steps = {peer: _next_token(model, eager, tokens) for peer, model in peers.items()}
    yield Case(f"{title}, next token", _next_token(ours, eager, tokens), steps, goal)


def quantized(title: str, name: str, goal: str = "") -> Iterator[Case]:
    torch.compiler.reset()
    eager, tokens = _load(name)
    model = quantize_linears(copy.deepcopy(eager))
    plain = _dequantized(model)
    yield Case(
        f"{title}, int4, next token",
        _next_token(torch.compile(model, backend="tvm_tile"), plain, tokens),
        {"eager float32": _next_token(eager, eager, tokens)},
        goal,
        reference=_next_token(plain, plain, tokens),
        note=f"perplexity {_perplexity(eager, tokens):.3g} to {_perplexity(model, tokens):.3g}",
    )


_SMOL = "SmolLM2-135M", "HuggingFaceTB/SmolLM2-135M-Instruct"

MODELS: dict[str, Callable[[], Iterator[Case]]] = {
    "smollm2": partial(compiled, *_SMOL, "1.15x; 1x"),
    "smollm2-int4": partial(quantized, *_SMOL, "2x"),
    "distilgpt2": partial(compiled, "DistilGPT2", "distilbert/distilgpt2"),
}
