"""Time each route into a framework on the CPU, beside its plain form.

Run it as `python -m benchmarks.integrations [pytorch] [transformers] [relax]`. It downloads a small model.
"""

import sys
from copy import deepcopy
from functools import partial

import torch
import torch.nn.functional as F
import tvm
from torch import nn
from tvm import relax

import tvm_tile as tt
import tvm_tile.torch as ttt
from benchmarks.cpu.timing import fastest
from tvm_tile import thread_pool
from tvm_tile.relax import DispatchTileKernels
from tvm_tile.relax.torch import from_exported_program

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
ROUNDS = 5


def table(title, rows):
    """`rows` gives a name and calls. The first call is the plain form, whose result the others must give."""
    for n, (name, calls) in enumerate(rows):
        if n == 0:
            print(f"\n| {title}, ms | {' | '.join(calls)} |\n|{'---|' * (len(calls) + 1)}")
        plain, *others = (call() for call in calls.values())
        torch.testing.assert_close(others, [plain] * len(others), rtol=1e-3, atol=1e-3)
        times = fastest(calls, ROUNDS, torch.get_num_threads()).values()
        print("|", " | ".join([name, *(f"{each * 1e3:.4g}" for each in times)]), "|", flush=True)


def pytorch():
    compiled = torch.compile(ttt.scaled_dot_product_attention, fullgraph=True)
    for queries, keys in (1, 16), (1, 4096), (256, 256), (2048, 2048):
        q, k, v = torch.randn(1, 8, queries, 64), *torch.randn(2, 1, 8, keys, 64)
        causal = queries > 1
        yield (
            f"{queries} x {keys}, causal" if causal else f"{queries} x {keys}",
            {
                "PyTorch": partial(F.scaled_dot_product_attention, q, k, v, is_causal=causal),
                "`tt.attention`": partial(tt.attention, q, k, v, causal=causal),
                "The drop-in": partial(ttt.scaled_dot_product_attention, q, k, v, is_causal=causal),
                "Compiled": partial(compiled, q, k, v, is_causal=causal),
            },
        )


def transformers():
    from transformers import AutoModel

    from tvm_tile.transformers import register

    models = {
        name: AutoModel.from_pretrained(MODEL, dtype=torch.float32, attn_implementation=name)
        for name in ("sdpa", register())
    }

    def read(model, tokens, mask):
        return model(tokens, mask, use_cache=False).last_hidden_state[:, -1]

    def step(model, tokens, mask, cache):
        result = model(tokens[:, -1:], mask, cache=cache).last_hidden_state
        cache.crop(-1)
        return result

    for label, batch, length in ("1 x 128", 1, 128), ("1 x 1024", 1, 1024), ("4 x 256, padded", 4, 256):
        tokens = torch.randint(1000, (batch, length))
        mask = torch.arange(length) >= torch.arange(batch)[:, None] * length // batch
        yield f"Read {label}", {name: partial(read, model, tokens, mask) for name, model in models.items()}
        cache = models["sdpa"](tokens[:, :-1], mask[:, :-1]).cache
        calls = {name: partial(step, model, tokens, mask, deepcopy(cache)) for name, model in models.items()}
        yield f"The next token after {label}", calls


class Block(nn.Module):
    def __init__(self, width=512):
        super().__init__()
        self.norm1, self.norm2 = nn.LayerNorm(width), nn.LayerNorm(width)
        self.qkv, self.project = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.mlp = nn.Sequential(nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width))

    def forward(self, x):
        parts = self.qkv(self.norm1(x)).chunk(3, -1)
        q, k, v = (each.unflatten(-1, (-1, 64)).transpose(1, 2) for each in parts)
        heads = F.scaled_dot_product_attention(q, k, v, is_causal=True)
        x = x + self.project(heads.transpose(1, 2).flatten(2))
        return x + self.mlp(self.norm2(x))


def relax_block():
    block, length = Block(), torch.export.Dim("length")
    program = torch.export.export(block, (torch.randn(1, 9, 512),), dynamic_shapes=({1: length},))
    mod, target = from_exported_program(program), tt.runtime.Runner("cpu").target
    stock, ours = (
        relax.VirtualMachine(tvm.compile(each, target), tvm.cpu())["main"]
        for each in (mod, DispatchTileKernels("cpu")(mod))
    )

    def run(main, x):
        return torch.from_dlpack(main(x)[0])

    for tokens in (1, 16, 128, 1024):
        x = torch.randn(1, tokens, 512)
        calls = {"PyTorch": block, "TVM alone": partial(run, stock), "With the pass": partial(run, ours)}
        yield f"Length {tokens}", {name: partial(call, x) for name, call in calls.items()}


SUITES = {
    "pytorch": ("Queries x keys", pytorch),
    "transformers": ("Tokens", transformers),
    "relax": ("One block", relax_block),
}

if __name__ == "__main__":
    if set(sys.argv[1:]) - set(SUITES):
        sys.exit(__doc__)
    torch.set_grad_enabled(False)
    torch.set_num_threads(thread_pool.size())
    cpu = tvm.target.codegen.llvm_get_system_cpu()
    print(f"{cpu}, {torch.get_num_threads()} threads, PyTorch {torch.__version__}, float32.")
    for title, rows in (SUITES[name] for name in sys.argv[1:] or SUITES):
        table(title, rows())
