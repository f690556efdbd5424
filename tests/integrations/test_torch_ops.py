"""The custom ops: their results, what tracing sees of them, and what they refuse."""

from unittest import mock

import pytest

torch = pytest.importorskip("torch")

import torch.nn.functional as F
from torch.utils._python_dispatch import TorchDispatchMode

import tvm_tile as tt
import tvm_tile.torch as ttt
from tests.integrations.tensors import check, random
from tests.runtime.processes import python
from tvm_tile.dlpack import CUDA
from tvm_tile.runtime.arrays.kinds import kind_of

X, W, V = random(2, 5, 16), random(24, 16, seed=1), random(16, seed=2)
Q, K = random(2, 5, 4, 16).transpose(1, 2), random(2, 2, 9, 16, seed=1)
BYTES, LENGTHS = (X * 30).to(torch.int8), torch.tensor([9, 6], dtype=torch.int32)

CALLS = {
    "linear": ("matmul", (X, W.T, W[:, 0], "gelu"), {}),
    "vector": ("matmul", (V, X.mT), {"out_dtype": torch.float16}),
    "int8": ("matmul", (BYTES, BYTES[0, 0]), {}),
    "scaled": ("matmul", (BYTES, BYTES.mT), {"scale_a": X[..., :1], "scale_b": V[:5]}),
    "attention": ("attention", (Q, K, K), {"causal": True}),
    "options": (
        "attention",
        (Q.contiguous(), K, K, 0.3, "top_left", (2, None), random(5, 9), 5.0, V[:4], LENGTHS),
        {"return_lse": True},
    ),
    "paged": (
        "attention",
        (Q[:1], K, K),
        {"q_offsets": torch.tensor([0, 2, 5]), "page_table": torch.tensor([[1], [0]])},
    ),
    "merge": ("merge_attention", ([Q, -Q], [Q[..., 0], Q[..., 1]], True), {}),
    "sum": ("reduce", (X, "sum", (0, -1), True), {}),
    "argmax": ("reduce", (X, "argmax", 1), {}),
    "softmax": ("softmax", (X.mT, 1), {}),
    "rms_norm": ("rms_norm", (X, V, 0.1), {}),
    "layer_norm": ("layer_norm", (X, V, -V, 0.1), {}),
    "topk": ("topk", (X, 3), {}),
}


class Calls(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.seen = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        self.seen.append((op, args))
        return op(*args, **kwargs)


@pytest.mark.slow
@pytest.mark.parametrize("case", CALLS)
def test_an_op_is_its_array_call_and_passes_opcheck(case):
    name, args, options = CALLS[case]
    with Calls() as calls:
        result = getattr(ttt, name)(*args, **options)
    torch.testing.assert_close(result, getattr(tt, name)(*args, **options), rtol=0, atol=0)
    # One op and no other: nothing was copied on the way.
    ((op, given),) = calls.seen
    assert op.namespace == "tvm_tile"
    torch.library.opcheck(op, given, test_utils=("test_schema", "test_faketensor"))


def block(x, w, v):
    heads = ttt.rms_norm(x, v, 0.1).unflatten(-1, (1, 16)).transpose(1, 2)
    x = x + ttt.scaled_dot_product_attention(heads, heads, heads, is_causal=True)[:, 0]
    return ttt.matmul(x, w.T, w[:, 0], "gelu")


def plain_block(x, w, v):
    heads = F.rms_norm(x, (16,), v, 0.1)
    x = x + F.scaled_dot_product_attention(heads, heads, heads, is_causal=True)
    return F.gelu(F.linear(x, w, w[:, 0]))


@pytest.mark.slow
def test_one_compiled_graph_keeps_the_ops_at_every_length():
    graphs = []

    def backend(graph, inputs):
        graphs.append([str(node.target) for node in graph.graph.nodes if "tvm_tile" in str(node.target)])
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

    compiled = torch.compile(block, fullgraph=True, dynamic=True, backend=backend)
    for length, stance in (5, "default"), (9, "fail_on_recompile"), (70, "fail_on_recompile"):
        x = random(2, length, 16)
        with torch.compiler.set_stance(stance):
            check(compiled(x, W, V), plain_block, x, W, V)
    assert graphs[-1] == [f"tvm_tile.{name}.default" for name in ("rms_norm", "attention", "matmul")]


@pytest.mark.slow
def test_inductor(tmp_path, monkeypatch):
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path))

    def attend(q, k):
        return ttt.scaled_dot_product_attention(q, k, k, is_causal=True, enable_gqa=True).transpose(1, 2)

    # Inductor asserts that the result has the strides that it was promised.
    torch.testing.assert_close(torch.compile(attend, fullgraph=True)(Q, K), attend(Q, K), rtol=0, atol=0)


def test_export_keeps_the_ops():
    class Norm(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.weight = torch.nn.Parameter(V)

        def forward(self, x):
            return ttt.rms_norm(x, self.weight, 0.1)

    program = torch.export.export(Norm(), (X,), dynamic_shapes=({1: torch.export.Dim("length")},))
    assert torch.ops.tvm_tile.rms_norm.default in [node.target for node in program.graph.nodes]
    x = random(2, 7, 16)
    check(program.module()(x), F.rms_norm, x, (16,), V, 0.1)


@pytest.mark.filterwarnings("ignore:.*torch.jit.script")
def test_a_forward_gradient_is_an_error():
    with pytest.raises(NotImplementedError, match="no gradient"):
        torch.func.jvp(lambda x: ttt.rms_norm(x, V, 0.1), (X,), (X,))
    with torch.autograd.forward_ad.dual_level(), pytest.raises(NotImplementedError, match="no gradient"):
        ttt.rms_norm(torch.autograd.forward_ad.make_dual(X, X), V, 0.1)


def test_a_functional_gradient_is_an_error():
    with pytest.raises(RuntimeError):
        torch.func.grad(lambda x: ttt.rms_norm(x, V, 0.1).sum())(X)


@pytest.mark.parametrize(
    "call, error, message",
    [
        (lambda: ttt.matmul(X, W.T, epilogue=abs), TypeError, "epilogue must be a name"),
        (lambda: ttt.matmul(X, W), ValueError, "inner size"),
        (lambda: ttt.attention(Q, K, K, causal="left"), ValueError, "causal must be"),
        (lambda: ttt.attention(Q, K, K, window=3), ValueError, "window must be"),
        (lambda: ttt.attention(Q, K, K, engine="wmma"), ValueError, "runs on a GPU"),
        (lambda: ttt.softmax(X.to_sparse()), (TypeError, NotImplementedError), "dense|Sparse"),
    ],
)
def test_refusals(call, error, message):
    with pytest.raises(error, match=message):
        call()


@pytest.mark.slow
def test_the_package_and_its_relax_pass_need_no_framework():
    # tvm-ffi imports torch wherever that is installed, so `python` hides it.
    assert python("import tvm_tile.relax; print('transformers' in sys.modules)").split() == ["False"]


def test_a_kernel_on_another_gpu_runs_inside_torchs_device_guard():
    with mock.patch.object(torch, "cuda") as cuda:
        cuda.device_count.return_value = 2
        kind_of(torch.Tensor).guarded(cuda.kernel, (CUDA, 1))("arrays")
    names = [call[0] for call in cuda.mock_calls[1:]]
    assert names == ["device", "device().__enter__", "kernel", "device().__exit__"]
    cuda.device.assert_called_once_with(1)


THREADS = """
del sys.modules["torch"]
import os, numpy as np, torch, tvm_tile as tt
a = np.arange(500 * 500, dtype="float32").reshape(500, 500) % 7
expected = tt.matmul(a, a)
assert (expected == a @ a).all()
for threads in (1, 4):
    torch.set_num_threads(threads)
    before = len(os.listdir("/proc/self/task"))
    result = tt.matmul(torch.from_numpy(a), torch.from_numpy(a))
    print(len(os.listdir("/proc/self/task")) - before)
    assert (result.numpy() == expected).all()
"""


@pytest.mark.slow
def test_kernels_start_as_many_of_torchs_threads_as_it_would():
    assert python(THREADS, TVM_NUM_THREADS=2).split() == ["0", "3"]
