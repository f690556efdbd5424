"""A whole language model through Relax. The goal is its build time."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from transformers import AutoModelForCausalLM

from .language import PROMPT
from .report import Case
from .through_relax import build_exported


class _Logits(torch.nn.Module):
    def __init__(self, name: str) -> None:
        super().__init__()
        self.model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).eval()

    def forward(self, tokens: torch.Tensor) -> Any:
        return self.model(tokens, use_cache=False).logits


def _smollm2(length: Any) -> Iterator[Case]:
    model = _Logits("HuggingFaceTB/SmolLM2-135M-Instruct")
    tokens = torch.randint(model.model.config.vocab_size, (1, PROMPT))
    run, note = build_exported(model, (tokens,), dynamic_shapes=({1: length},))
    name = f"SmolLM2-135M, Relax, {'any length' if length else 'fixed length'}"
    yield Case(name, partial(run, tokens), {"eager": partial(model, tokens)}, "built in 20 s", note=note)


MODELS: dict[str, Callable[[], Iterator[Case]]] = {
    "smollm2-relax": partial(_smollm2, None),
    "smollm2-relax-symbolic": partial(_smollm2, torch.export.Dim.DYNAMIC),
}
