"""Decoders through `torch.export`: symbolic lengths, and KV caches that are updated in place."""

import pytest

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")

import tvm
from transformers.integrations.executorch import convert_and_export_with_cache
from tvm import relax

import tvm_tile as tt
from tests.integrations.tensors import random
from tvm_tile.relax import DispatchTileKernels
from tvm_tile.relax.torch import from_exported_program

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore")]
ANY = torch.export.Dim.DYNAMIC
LONG_ON_GPU = pytest.mark.parametrize("engine", ["cpu", pytest.param("wgmma", marks=pytest.mark.long)])


def built(mod, engine):
    """A function from torch tensors, which it may update, to the first result."""
    target = tt.runtime.Runner(engine).target
    with target:
        executable = tvm.compile(DispatchTileKernels()(mod), target)
    if engine == "cpu":
        main = relax.VirtualMachine(executable, tvm.cpu())["main"]
        return lambda *args: torch.from_dlpack(main(*args)[0])
    main = tt.sim.load(executable)["main"]
    return lambda *args: torch.from_numpy(main(*(x.numpy() if torch.is_tensor(x) else x for x in args))[0])


class Function(torch.nn.Module):
    def __init__(self, forward, model=None):
        super().__init__()
        self.model, self.forward = model, forward


@pytest.fixture
def llama():
    sizes = {"hidden_size": 64, "intermediate_size": 64, "num_attention_heads": 2, "num_key_value_heads": 1}
    config = transformers.LlamaConfig(vocab_size=99, num_hidden_layers=1, initializer_range=0.15, **sizes)
    torch.manual_seed(0)
    with torch.no_grad():
        yield transformers.AutoModelForCausalLM.from_config(config).eval()


def tokens(count):
    return torch.randint(3, 99, (1, count))


@pytest.mark.parametrize("engine", [pytest.param("cpu", marks=pytest.mark.long), "wgmma"])
def test_a_static_cache_is_updated_in_place(llama, engine):
    cache = {"batch_size": 1, "max_cache_len": 32}
    llama.generation_config = transformers.GenerationConfig(
        use_cache=True, cache_implementation="static", cache_config=cache
    )
    ids = tokens(3)
    expected = llama(ids, use_cache=False).logits
    program = convert_and_export_with_cache(llama)
    mod = from_exported_program(program)
    assert mod.script().count("call_tir_inplace") == 2
    main, buffers = built(mod, engine), dict(program.named_buffers())
    state = [buffers[name].clone() for name in mod["main"].attrs["state"]]
    steps = [main(ids[:, n : n + 1], torch.tensor([n]), *state) for n in range(3)]
    torch.testing.assert_close(torch.cat(steps, 1), expected)
    with pytest.raises((ValueError, tt.sim.KernelError), match="out of range"):
        main(ids[:, :1], torch.tensor([32]), *state)


@LONG_ON_GPU
def test_a_dynamic_cache_with_symbolic_lengths(llama, engine):
    def step(ids, mask, k, v):
        cache = transformers.DynamicCache()
        cache.update(k, v, 0)
        return llama(ids, attention_mask=mask, past_key_values=cache).logits

    def inputs(new, past):
        mask = (torch.arange(past + new) >= 2).long()[None]
        return tokens(new), mask, random(1, 1, past, 32), random(1, 1, past, 32, seed=1)

    shapes = {1: ANY}, {1: ANY}, {2: ANY}, {2: ANY}
    program = torch.export.export(Function(step, llama), inputs(8, 5), dynamic_shapes=shapes)
    main = built(from_exported_program(program), engine)
    for each in inputs(3, 7), inputs(1, 20):
        torch.testing.assert_close(main(*each), step(*each))


@pytest.mark.long
@pytest.mark.parametrize("engine", ["cpu", "wgmma"])
@pytest.mark.parametrize("length", [None, ANY])
def test_a_whole_model_with_no_mask(llama, engine, length):
    model = Function(lambda ids: llama(ids, use_cache=False).logits, llama)
    program = torch.export.export(model, (tokens(8),), dynamic_shapes=({1: length},))
    ids = tokens(8 if length is None else 19)
    torch.testing.assert_close(built(from_exported_program(program), engine)(ids), model(ids))


@LONG_ON_GPU
def test_writes_to_inputs_and_their_bounds(engine):
    def append(x, start, cache, old, count):
        end = start + x.shape[0]
        cache[start:end] = x
        before = old * 2  # So `old` cannot be written over at once.
        old[start:end] = x
        count += 1
        return cache[:end] + before[:end] + start

    def inputs(length, start):
        return random(length, 4), start, random(9, 4, seed=1), random(9, 4, seed=2), torch.tensor(5)

    shapes = {0: ANY}, ANY, None, None, None
    mod = from_exported_program(torch.export.export(Function(append), inputs(3, 2), dynamic_shapes=shapes))
    assert mod.script().count("call_tir_inplace") == 1
    main = built(mod, engine)
    for length, start in (1, 8), (4, 0):
        ours, theirs = inputs(length, start), inputs(length, start)
        torch.testing.assert_close((main(*ours), ours), (append(*theirs), theirs))
    with pytest.raises(ValueError, match="outside axis 0 of cache"):
        main(*inputs(2, 8))
    with pytest.raises(ValueError, match="start must be from 0"):
        main(*inputs(2, -3))


def test_repeated_layers_are_decomposed_once(monkeypatch):
    def layers(x, y):
        for step in range(12):  # Calls that differ only in a number, a shape or a repeated operand.
            a, b = (x * y + x * x).tanh().chunk(2, 1)
            x = torch.cat([b, a[:, :1], a[:, 1:]], 1).flip(0) * (0.5 if step % 2 else 0.9)
            x = x.view(x.shape[0] * 2, -1).roll(1, 1).view(x.shape)
        return x

    sizes = []
    stock = torch.export.ExportedProgram.run_decompositions
    monkeypatch.setattr(
        torch.export.ExportedProgram,
        "run_decompositions",
        lambda self, table: (
            sizes.append(sum(x.op == "call_function" for x in self.graph.nodes)) or stock(self, table)
        ),
    )
    program = torch.export.export(
        Function(layers), (random(5, 8), random(8)), dynamic_shapes=({0: ANY}, None)
    )
    main = relax.VirtualMachine(tvm.compile(from_exported_program(program), "llvm"), tvm.cpu())["main"]
    x, y = random(7, 8), random(8, seed=1)
    torch.testing.assert_close(torch.from_dlpack(main(x, y)[0]), layers(x, y))
    assert sum(sizes) < len(program.graph.nodes) / 5
