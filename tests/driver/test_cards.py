"""Code for one card on a machine with another, and machines that cannot be served."""

import sys

import numpy as np
import pytest
import tvm
from tvm.script import tirx as T

import tvm_tile as tt
from tests.driver.cuda import random
from tests.driver.test_calls import CLI
from tests.references.attention import check_attention
from tests.runtime.processes import in_process, python
from tvm_tile.dlpack import CUDA
from tvm_tile.runtime.arrays.transfer import as_tensor

LOAD_AND_RUN = """
sys.modules["tvm_tile"] = None
import ctypes, numpy as np, tvm
ctypes.CDLL(tvm.__path__[0] + "/lib/libtvm_runtime_cuda.so")
a = np.random.default_rng(0).integers(-2, 3, (16, 1024)).astype("float16")
arrays = [tvm.runtime.tensor(each, tvm.cuda()) for each in (a, a.T.copy(), np.empty((16, 16), "float16"))]
tvm.runtime.load_module(sys.argv[1])["matmul"](*arrays)
assert (arrays[2].numpy() == a @ a.T).all()
"""


@pytest.mark.parametrize("exporter", ["an H100", "no driver"])
def test_a_library_for_sm_80_runs_on_later_cards_with_only_tvms_runtime(stand_in, tmp_path, exporter):
    library, environment = tmp_path / "matmul.so", stand_in.environment() if exporter == "an H100" else {}
    python(CLI, "export", "matmul", "16x4096", "4096x16", "--arch", "sm_80", "-o", library, **environment)
    cards = (80, 120) if exporter == "an H100" else (90,)
    for card in cards:
        python(LOAD_AND_RUN, library, TVM_USE_RUNTIME_LIB=1, PATH="", **stand_in.environment(card))
    loads = [(each["arch"], each["jit"]) for each in stand_in.events("load")]
    assert loads == [("sm_80", card != 80) for card in cards]
    assert len(stand_in.events("allocate")) == len(stand_in.events("free")) == len(cards)


def attend_with_code_for_sm_80():
    @T.prim_func(s_tir=True)
    def function(Q: T.Buffer((1, 1, 130, 128), "float16"), Out: T.Buffer((1, 1, 130, 128), "float16")):
        T.tt.attention(Q, Q, Q, Out)

    (q, gpu_q), (_, out) = random(1, 1, 130, 128), random(1, 1, 130, 128)
    tvm.tirx.build(function, target={"kind": "cuda", "arch": "sm_80"})(gpu_q, out)
    check_attention(out.numpy(), q, q, q)


def test_a_module_for_sm_80_fits_the_shared_memory_of_smaller_cards(stand_in):
    in_process(attend_with_code_for_sm_80, **stand_in.environment(89))
    assert [each["arch"] for each in stand_in.events("load")] == ["sm_80"]


def build_without_tiles():
    @T.prim_func(s_tir=True)
    def function(A: T.Buffer((32,), "float16")):
        for i in T.thread_binding(32, "threadIdx.x"):
            A[i] = A[i] * T.float16(2)

    a, gpu_a = random(32)
    tvm.tirx.build(function, target={"kind": "cuda", "arch": "sm_86"})(gpu_a)
    assert (gpu_a.numpy() == 2 * a).all()


def test_a_program_with_no_tile_op_is_still_compiled_for_the_card(stand_in):
    in_process(build_without_tiles, **stand_in.environment(75))
    assert [each["arch"] for each in stand_in.events("load")] == ["sm_75"]


def simulate_hopper():
    a = np.ones((64, 64), "float16")
    with tt.simulate("sm_90a") as simulation:
        assert (tt.matmul(a, a, engine="wgmma") == 64).all()
    assert len(simulation.launches) == 1


@pytest.mark.parametrize("machine", ["hidden", "old driver", "A100"])
def test_the_simulator_works_beside_any_driver(stand_in, machine):
    environment = {
        "hidden": stand_in.environment() | {"CUDA_VISIBLE_DEVICES": ""},
        "old driver": stand_in.environment(version=12080),
        "A100": stand_in.environment(80),
    }
    in_process(simulate_hopper, **environment[machine])
    assert stand_in.events("launch") == []


def be_refused(message):
    array = np.ones((64, 64), "float16")
    tensor = as_tensor(array, (CUDA, 0))  # As PyTorch, with its own runtime, would hand it over.
    with pytest.raises(RuntimeError, match=f"^a is on cuda:0, but {message}$"):
        tt.matmul(tensor, tensor)
    with pytest.warns(UserWarning, match=f"^kernels run in the simulator, since {message}$"):
        assert tt.runtime.Runner("wmma").simulated


@pytest.mark.parametrize("real_runtime", [False, True])
def test_an_old_driver_is_named(stand_in, real_runtime):
    message = "the NVIDIA driver supports CUDA 12.4, and CUDA 13 is needed: install driver 580 or later"
    in_process(be_refused, message, **stand_in.environment(75, version=12040, real_runtime=real_runtime))


def test_an_old_card_is_named(stand_in):
    message = r"cuda:0 \(Stand-in, not a GPU\) is sm_70, and sm_75 \(a T4\) or later is needed"
    in_process(be_refused, message, **stand_in.environment(70))


def test_with_the_gpu_hidden_the_demo_simulates_and_warns_of_nothing(stand_in):
    environment = stand_in.environment() | {
        "CUDA_VISIBLE_DEVICES": "",
        "PYTHONWARNINGS": "error::UserWarning",
    }
    assert python(CLI, "demo", **environment).count("Ran on the simulator") == 2


def compile_and_use_the_cpu():
    sys.modules["cuda"] = None  # Each release of PyTorch pins its own cuda-bindings, so we need none.
    compiled = tt.toolchain.compile_cuda('extern "C" __global__ void k(float* x) { x[0] = 1; }', "sm_80")
    assert "registers" in compiled.log
    tt.reduce(np.ones(8, "float32"), "sum")


def test_neither_the_compiler_nor_the_cpu_starts_cuda(stand_in):
    """NVRTC would, to reach a cache whose hits have no log. After that, a forked child has no GPU."""
    in_process(compile_and_use_the_cpu, **stand_in.environment())
    assert stand_in.events("init") == []
