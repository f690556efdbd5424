"""The cases and the peers of the GPU harness, as far as they go without a GPU."""

# ruff: noqa: E402

from dataclasses import replace
from functools import partial
from types import SimpleNamespace

import pytest

torch = pytest.importorskip("torch")
pytest.importorskip("triton")

from hypothesis import settings
from triton.runtime.jit import JITFunction
from triton.tools.tensor_descriptor import TensorDescriptor

import tvm_tile as tt
from benchmarks.gpu import measure, probes
from benchmarks.gpu.cases import all_cases
from benchmarks.gpu.cases.case import plain
from benchmarks.gpu.goals import COPY, GOALS, OURS, STOCK
from benchmarks.gpu.peers import dlight, pytorch, triton_attention, triton_matmul
from tests.sim.triton_kernels import Boxed, Call
from tvm_tile.runtime import Runner
from tvm_tile.runtime.call import targets
from tvm_tile.runtime.call.dispatch import jobs

TINY, FULL = all_cases("cpu"), all_cases("meta")
# The last case of each kind stands for those that differ from it only in their sizes.
KINDS = {title.rstrip("0123456789 xbhdf/").partition(" Llama")[0]: title for title in TINY}


def test_every_goal_has_cases_with_its_contenders():
    for goal in GOALS:
        cases = [case for case in FULL.values() if case.suite == goal.suite]
        assert cases and all({goal.ours, goal.peer or goal.ours} <= set(case.contenders) for case in cases)
    assert all(any(not name.startswith(OURS) for name in case.contenders) for case in FULL.values())


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:flex_attention called without torch.compile")
@pytest.mark.parametrize("title", KINDS.values())
def test_peers_compute_the_reference_and_ours_accepts_the_inputs(title, monkeypatch):
    monkeypatch.setattr(pytorch.torch, "compile", lambda function, **_: function)
    torch.manual_seed(0)
    case, errors = TINY[title], {}
    peers = {name: each for name, each in case.contenders.items() if not name.startswith((OURS, STOCK))}
    inputs = case.inputs()
    found = measure.check(replace(case, contenders=peers), inputs, errors)
    assert not errors and set(found) == set(peers) - {COPY}
    least, most = (0.2, 0.45) if case.mean else (0, 0.02)  # A dropout of 0.1 moves a result by about a third.
    assert all(least <= error < most for error in found.values()), found
    with tt.simulate("sm_90a"):
        call = case.contenders[OURS](*inputs)
    assert jobs(targets.cuda("sm_90a").tvm, call)[0].calls


def test_torch_accepts_the_calls_that_only_a_gpu_can_run(monkeypatch):
    """Meta tensors have the full shapes and no data, and torch checks each call's arguments against them."""
    monkeypatch.setattr(torch.Tensor, "fake_device", torch.device("cuda"), raising=False)
    monkeypatch.setattr(tt, "pack_weights", lambda values, *_: SimpleNamespace(packed=values))
    tried = 0
    for title in KINDS.values():
        names = [n for n in FULL[title].contenders if n not in TINY[title].contenders and "Triton" not in n]
        for name in names:
            inputs = FULL[title].inputs()
            result = FULL[title].contenders[name](*inputs)()
            assert (result[0] if isinstance(result, tuple) else result).shape[:-1] == inputs[0].shape[:-1]
            tried += 1
    assert tried >= 5


@pytest.fixture
def triton_in_simulator(monkeypatch):
    """Triton's launches are compiled for Hopper, and run in the simulator."""

    def argument(value):
        if isinstance(value, TensorDescriptor):
            return Boxed(value.base.numpy(), tuple(value.block_shape))
        return value.numpy() if isinstance(value, torch.Tensor) else value

    def launch(kernel, *values, grid, warmup, **keywords):
        Call(kernel, 90, grid, *map(argument, values), **keywords).run()

    monkeypatch.setattr(JITFunction, "run", launch)
    monkeypatch.setattr(
        torch.cuda, "get_device_properties", lambda _: SimpleNamespace(multi_processor_count=2)
    )
    torch.manual_seed(0)
    return partial(torch.randn, dtype=torch.half)


def candidates(*searches):
    """CI runs the last of each search. `--hypothesis-profile=long` runs every one."""
    is_long = settings().max_examples > 100
    listed = [list(search.candidates.items())[0 if is_long else -1 :] for search in searches]
    return [pytest.param(candidate, id=name) for each in listed for name, candidate in each]


def check(result, reference, *inputs):
    measure.assert_within_tolerance(result, reference(*(x.double() for x in inputs)), reference(*inputs))


@pytest.mark.slow
@pytest.mark.parametrize("peer", candidates(triton_matmul.PERSISTENT["Triton"]))
def test_persistent_triton_matmuls(triton_in_simulator, peer):
    a, b = triton_in_simulator(272, 272), triton_in_simulator(272, 272)
    for right in (b, b.T):
        check(peer(a, right)(), torch.matmul, a, right)


@pytest.mark.slow
@pytest.mark.parametrize("peer", candidates(triton_matmul.TILED["Triton"], triton_matmul.FEW_ROWS["Triton"]))
def test_tiled_triton_matmuls(triton_in_simulator, peer):
    a, b, bias = triton_in_simulator(67, 304), triton_in_simulator(75, 304).T, triton_in_simulator(75)
    check(peer(a, b, bias)(), TINY[KINDS["irregular: bias + GELU"]].reference, a, b, bias)


@pytest.mark.slow
@pytest.mark.parametrize("peer", candidates(triton_attention.search(causal=True)))
def test_triton_attention(triton_in_simulator, peer):
    inputs = [triton_in_simulator(1, heads, 256, 128) for heads in (4, 2, 2)]
    reference = partial(torch.nn.functional.scaled_dot_product_attention, is_causal=True, enable_gqa=True)
    check(peer(*inputs)(), reference, *inputs)


def test_the_padded_peer_gives_cublas_whole_lines(monkeypatch):
    a, b, strides = torch.randn(5, 67), torch.randn(131, 67).T, []
    monkeypatch.setattr(
        torch.Tensor, "__matmul__", lambda x, y: strides.append((x.stride(), y.stride())) or x.mm(y)
    )
    torch.testing.assert_close(pytorch.padded_product(a, b), a.mm(b))
    assert strides == [((128, 1), (1, 128))]


def test_a_softmax_with_its_small_entries_zeroed_is_not_timed():
    def zeroing(x):
        return x.softmax(-1) * (x > -2)

    case, errors = TINY["bandwidth: softmax 65536x4096 bf16"], {}
    contenders = {OURS: plain(torch.softmax, dim=-1), f"{OURS} zeroing": plain(zeroing)}
    measure.check(replace(case, contenders=contenders), [torch.linspace(-3, 3, 64).bfloat16()[None]], errors)
    assert list(errors) == [f"{OURS} zeroing"] and "should be" in errors[f"{OURS} zeroing"]


@pytest.mark.slow
@pytest.mark.parametrize("name", {probe[:2]: name for name, (_, probe) in probes.PROBES.items()}.values())
def test_each_kind_of_probe_agrees_with_its_reference(name, monkeypatch):
    """On the CPU engine, which is the quickest. The GPU's engines have their own tests."""
    engine, probe = probes.PROBES[name]
    options = {key: value for key, value in probe.options.items() if key != "plan"}
    monkeypatch.setitem(probes.PROBES, name, (engine, probe._replace(options=options)))
    fixture = probes.run(name, lambda _: Runner("cpu"))
    assert probes.replay(fixture._replace(engine="cpu")) == 0


@pytest.mark.slow
def test_stock_tvm_gets_its_tensor_cores_and_is_right_on_the_host():
    (kernel,) = tt.report(dlight.build(dlight.matmul_op, ((256, 256),) * 2, "sm_90")).kernels
    assert "HMMA" in kernel.sass
    q, k, v = (torch.randn(1, 2, 16, 16, dtype=torch.half) for _ in range(3))
    expected = torch.nn.functional.scaled_dot_product_attention(q, k, v)
    assert (dlight.attention(q, k, v)() - expected).norm() < 0.02 * expected.norm()


@pytest.mark.long
@pytest.mark.parametrize(
    "name", [name for name, (_, probe) in probes.PROBES.items() if "plan" in probe.options]
)
def test_each_probe_of_a_plan_agrees_with_its_reference_in_the_simulator(name):
    fixture = probes.run(name, lambda engine: Runner(engine, simulate=True))
    assert not fixture.is_from_hardware and probes.replay(fixture) == 0
