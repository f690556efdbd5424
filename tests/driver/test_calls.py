"""The main jobs, through TVM's real CUDA runtime and the stand-in driver."""

import json
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import tvm
from tvm import relax

import tvm_tile as tt
from tests.driver.cuda import Stream, random
from tests.references.attention import check_attention
from tests.runtime.processes import in_process, python
from tvm_tile.relax import DispatchTileKernels

ROOT = Path(__file__).parents[2]
CLI = "from tvm_tile.cli import main; sys.exit(main(sys.argv[1:]))"


@pytest.fixture(autouse=True)
def no_fault(stand_in):
    yield
    assert stand_in.events("fault") == []


@pytest.mark.parametrize(("card", "arch"), [(90, "sm_90a"), (75, "sm_75")])
def test_the_demo(stand_in, card, arch):
    output = python(CLI, "demo", **stand_in.environment(card))
    assert output.count(f"Ran on cuda:0, Stand-in, not a GPU ({arch})") == 2
    assert "Both agree with NumPy." in output
    assert [each["arch"] for each in stand_in.events("load")] == [arch, arch]
    assert len(stand_in.events("launch")) == 2


def multiply_on_a_stream():
    (a, gpu_a), (b, gpu_b), stream = random(130, 72), random(72, 136, seed=1), Stream()
    with stream.current():
        c = tt.matmul(gpu_a, gpu_b, engine="wgmma")
    stream.synchronize()
    assert c.device == tvm.cuda() and (c.numpy() == a @ b).all()
    print(json.dumps([stream.handle.value, *tt.runtime.cache.info()[:2]]))


def test_a_kernel_is_launched_on_the_current_stream_and_then_comes_from_disk(stand_in):
    stream, *cold = json.loads(in_process(multiply_on_a_stream, **stand_in.environment()))
    _, *warm = json.loads(in_process(multiply_on_a_stream, PATH="", **stand_in.environment()))
    assert (cold, warm) == ([1, 0], [0, 1])
    assert [each["stream"] for each in stand_in.events("launch")] == [stream, stream]


def call_each_op():
    (q, gpu_q), (k, gpu_k) = random(2, 4, 3, 64), random(2, 2, 40, 64, seed=1)
    out = tt.attention(gpu_q, gpu_k, gpu_k, kv_lengths=[17, 40])
    check_attention(out.numpy(), q, k, k, kv_lengths=np.array([17, 40]))

    a, gpu_a = random(40, 64, dtype="int8")
    scaled = tt.matmul(gpu_a, random(64, 32, dtype="int8", seed=1)[1], scale_a=2.0, scale_b=[0.5] * 32)
    assert (scaled.numpy() == a.astype("int32") @ random(64, 32, dtype="int8", seed=1)[0]).all()

    x, gpu_x = random(5, 300, dtype="float32")
    assert (tt.reduce(gpu_x, "sum", axis=1).numpy() == x.sum(1)).all()
    assert (tt.matmul([[1.0, 2.0]], random(2, 3, dtype="float64")[1]).numpy().shape) == (1, 3)
    with ThreadPoolExecutor() as pool:  # A new thread has no context.
        assert (pool.submit(tt.reduce, gpu_x, "sum", axis=1).result().numpy() == x.sum(1)).all()

    with pytest.raises(ValueError, match="b is on the host, but a is on cuda:0"):
        tt.matmul(gpu_x, x.T)
    with pytest.raises(tt.engines.Unsupported, match="engine 'cpu' cannot"):
        tt.reduce(gpu_x, "sum", engine="cpu")
    runner, out = tt.runtime.Runner("simt"), np.full(10, 7, "float32")
    assert runner.on_gpu and not tt.runtime.Runner("mma", "sm_80").on_gpu
    runner(tt.reduce, x, "sum", axis=1, out=out[::2])
    assert (out[::2] == x.sum(1)).all() and (out[1::2] == 7).all()


def test_array_calls_take_lists_and_numbers_beside_gpu_arrays(stand_in):
    in_process(call_each_op, **stand_in.environment())


def attend_to_one_head():
    tt.attention(*[random(1, 1, 130, 64)[1]] * 3, engine="wgmma").numpy()


def test_each_stride_of_a_tensor_map_spans_the_axes_inside_it(stand_in):
    in_process(attend_to_one_head, **stand_in.environment())
    maps = stand_in.events("map")
    assert any(1 in each["shape"] for each in maps)
    for each in maps:
        inner = np.multiply(each["shape"], each["strides"])[:-1]
        assert (each["strides"][1:] >= inner).all(), each


def multiply_on_each_device():
    for device in (1, 0, 1):
        a, gpu_a = random(64, 64, device=device)
        c = tt.matmul(gpu_a, gpu_a)
        assert c.device == tvm.cuda(device) and (c.numpy() == a @ a).all()
    with pytest.raises(ValueError, match="b is on cuda:0, but a is on cuda:1"):
        tt.matmul(gpu_a, random(64, 64)[1])
    assert (
        tt.schedules.common.devices.multiprocessors(tvm.target.Target({"kind": "cuda", "arch": "sm_86"}))
        == 28
    )


def test_two_devices_each_get_their_own_code(stand_in):
    in_process(multiply_on_each_device, **stand_in.environment(90, 86))
    loads = [(each["device"], each["arch"], each["jit"]) for each in stand_in.events("load")]
    assert loads == [(1, "sm_86", False), (0, "sm_90a", False)]
    assert [each["device"] for each in stand_in.events("launch")] == [1, 0, 1]


def run_a_relax_model():
    (x, gpu_x), (w, gpu_w) = random(3, 2048), random(2048, 64, seed=1)
    inputs = [relax.Var(n, relax.TensorType(each.shape, "float16")) for n, each in (("x", x), ("w", w))]
    builder = relax.BlockBuilder()
    with builder.function("main", inputs):
        with builder.dataflow():
            out = builder.emit_output(relax.op.negative(relax.op.matmul(*inputs)))
        builder.emit_func_output(out)
    target = tvm.target.Target({"kind": "cuda", "arch": "sm_90a"})
    executable = tvm.compile(DispatchTileKernels()(builder.get()), target)
    assert (relax.VirtualMachine(executable, tvm.cuda())["main"](gpu_x, gpu_w).numpy() == -(x @ w)).all()


def test_relax(stand_in):
    in_process(run_a_relax_model, **stand_in.environment())
    assert any("matmul" in each["name"] for each in stand_in.events("launch"))


def tune_a_reduction():
    x, gpu_x = random(4, 256, dtype="float32")
    tuned = tt.tune(tt.reduce, gpu_x, "sum", axis=1, trials=2, progress=False)
    assert [trial.error for trial in tuned.trials] == [None, None]
    assert (tt.reduce(gpu_x, "sum", axis=1).numpy() == x.sum(1)).all()
    print(tuned.path)


@pytest.mark.slow
@pytest.mark.usefixtures("without_torch")
def test_the_tuner_names_the_stand_in_in_its_table(stand_in, tmp_path):
    table = Path(in_process(tune_a_reduction, **stand_in.environment()).strip())
    assert table.is_relative_to(tmp_path)
    assert json.loads(table.read_text())["device"]["name"] == "Stand-in, not a GPU"


def test_nothing_from_the_stand_in_is_kept_as_a_result():
    for path in (*ROOT.glob("schedules/tuned/*.json"), *ROOT.glob("tests/fixtures/*.npz")):
        assert "stand-in" not in path.name.lower() and b"Stand-in" not in path.read_bytes()
