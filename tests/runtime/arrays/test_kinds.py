"""Torch's and TVM's tensors, and the trip to a device and back."""

import numpy as np
import pytest
import tvm

import tvm_tile as tt
from tests.references import normal
from tests.references.matmul import check_matmul
from tvm_tile.runtime import trace
from tvm_tile.runtime.arrays.transfer import call_on


@pytest.fixture
def torch():
    return pytest.importorskip("torch")


def test_tvm_tensors():
    a = np.arange(24, dtype="float32").reshape(2, 3, 4)
    later = tvm.runtime._ffi_api.TVMTensorCreateView(
        tvm.runtime.tensor(a), tvm.runtime.ShapeTuple((4, 2)), "float32", 4
    )
    result = tt.matmul(tvm.runtime.tensor(a), later)
    assert isinstance(result, tvm.runtime.Tensor)
    np.testing.assert_array_equal(result.numpy(), a @ a.ravel()[1:9].reshape(4, 2))


def test_torch_tensors(torch):
    x = torch.arange(72.0).reshape(2, 6, 6) % 7
    for a, b in (
        (x, x),
        (x.mT, x[0, 1]),
        (x[:, 1:], x[0].expand(2, 6, 6)),
        (x[:, :, :0], x[:, :0]),
        (x[:0], x[0]),
    ):
        torch.testing.assert_close(tt.matmul(a, b), a @ b, rtol=0, atol=0)
    torch.testing.assert_close(tt.reduce(x.bfloat16(), "sum"), x.sum().bfloat16(), rtol=0, atol=0)
    assert tt.matmul(x.half(), x.half(), out_dtype=torch.float32).dtype == torch.float32
    with torch.device("meta"):
        assert tt.matmul(x, x).device == x.device


def test_a_lazily_negated_tensor(torch):
    z = torch.complex(torch.ones(3), torch.ones(3))
    assert (tt.reduce(z.imag, "sum").item(), tt.reduce(z.conj().imag, "sum").item()) == (3, -3)


def test_gradients_are_never_silently_lost(torch):
    x, weight = torch.ones(2, 2), torch.ones(2, 2, requires_grad=True)
    with torch.no_grad():
        assert (tt.matmul(x, weight) == 2).all()
    with pytest.raises(ValueError, match="b requires grad"):
        tt.matmul(x, weight)
    loss = (x * weight).sum()
    tt.matmul(torch.ones(2, 2), torch.ones(2, 2), out=x)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_tensors_without_dense_memory_are_refused(torch):
    for x in (torch.eye(2).to_sparse(), torch.ones(2, 2, device="meta")):
        with pytest.raises(TypeError, match="x must be a dense tensor"):
            tt.reduce(x, "sum")


def test_scratch_comes_from_torchs_allocator(torch, monkeypatch):
    made, guards = [], torch._C._dynamo.guards
    allocate = guards._empty_strided_cpu
    monkeypatch.setattr(guards, "_empty_strided_cpu", lambda *a: made.append(allocate(*a)) or made[-1])
    a, b = normal(0, 2, 1024), normal(1, 1024, 8)
    plan = tt.schedules.MatmulPlan("mma", 16, 128, 64, (1, 4), 2, fill=4)
    with tt.simulate():
        result = tt.matmul(torch.from_numpy(a), torch.from_numpy(b), plan=plan)
    check_matmul(result.numpy(), a, b)
    check_matmul(made[1].reshape(4, 2, 8)[0].numpy(), a[:, :256], b[:256])


def test_a_transfer_keeps_strides_alignment_and_overlap():
    memory = np.arange(200, dtype="float32").reshape(10, 20) % 5
    a, b, out = memory[4::-1, 1:8:2], memory[:4, 9:12], memory[5:, 3:6]
    expected = memory.copy()
    expected[5:, 3:6] = a @ b

    def product(left, right, out):
        assert left.strides == (-20, 2) and left.data_ptr() % 64 == a.ctypes.data % 64
        assert left.data_ptr() != a.ctypes.data
        assert right.data_ptr() - left.data_ptr() == b.ctypes.data - a.ctypes.data
        return tt.matmul(left, right, out=out), tt.reduce(left, "sum", 0)

    given, made = call_on(tvm.cpu(), product, a, b, out=out)
    assert given is out
    np.testing.assert_array_equal(memory, expected)
    np.testing.assert_array_equal(made, a.sum(0))


@pytest.mark.parametrize("engine", ["cpu", "simt"])
def test_a_runner_calls_a_module(run):
    a, c = normal(0, 9, 12, dtype="float32")[::-1], np.full((9, 9), np.nan, "float32")
    (function,) = trace(run.target, tt.matmul, a, a.T)
    run.build(function)(a, a, c)
    check_matmul(c, a, a.T)
    assert len(run.launches) == run.simulated
