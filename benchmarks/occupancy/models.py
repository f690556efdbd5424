"""The sizes of a dozen open models."""

from typing import NamedTuple


class Model(NamedTuple):
    width: int
    heads: int
    kv_heads: int
    dim: int
    hidden: int
    """The width of the MLP."""
    vocabulary: int
    is_gated: bool = True

    def layers(self) -> dict[str, tuple[int, int]]:
        """Each linear layer's outputs and inputs. Gate and up are one product, and so are Q, K and V."""
        return {
            "qkv": ((self.heads + 2 * self.kv_heads) * self.dim, self.width),
            "out": (self.width, self.heads * self.dim),
            "up": (self.hidden * (2 if self.is_gated else 1), self.width),
            "down": (self.width, self.hidden),
            "logits": (self.vocabulary, self.width),
        }


MODELS = {
    "GPT-2": Model(768, 12, 12, 64, 3072, 50257, is_gated=False),
    "SmolLM2-135M": Model(576, 9, 3, 64, 1536, 49152),
    "Qwen2.5-0.5B": Model(896, 14, 2, 64, 4864, 151936),
    "Llama-3.2-1B": Model(2048, 32, 8, 64, 8192, 128256),
    "Phi-3-mini": Model(3072, 32, 32, 96, 8192, 32064),
    "Falcon-7B": Model(4544, 71, 1, 64, 18176, 65024, is_gated=False),
    "Qwen2.5-7B": Model(3584, 28, 4, 128, 18944, 152064),
    "Llama-3.1-8B": Model(4096, 32, 8, 128, 14336, 128256),
    "Gemma-2-9B": Model(3584, 16, 8, 256, 14336, 256000),
    "Mistral-Nemo": Model(5120, 32, 8, 128, 14336, 131072),
    "Qwen3-32B": Model(5120, 64, 8, 128, 25600, 151936),
    "Llama-3.1-70B": Model(8192, 64, 8, 128, 28672, 128256),
}
TOKENS = (1, 4, 16, 24, 48, 64, 100, 128, 200, 256, 384, 512, 700, 1024, 1500, 2048, 3000, 4096, 8192)
SEQUENCES = (1, 2, 3, 4, 8, 12, 16, 32, 48, 64, 128, 256)
