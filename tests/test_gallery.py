"""The gallery's kernels agree with NumPy, and do what its README says by the simulator's counts."""

import ast
import re
import runpy
from pathlib import Path

import numpy as np
import pytest
import tvm

import tvm_tile as tt
from tests.references import gallery as references
from tests.tolerance import assert_close
from tvm_tile.engines import ENGINES
from tvm_tile.runtime import Runner

GALLERY = Path(__file__).parent.parent / "tutorials/kernels"


def on(*in_ci, among=tuple(ENGINES)):
    """The CPU and the given engines in CI, and the others in the long run."""
    marks = {name: pytest.mark.slow if name in (*in_ci, "cpu") else pytest.mark.long for name in among}
    return pytest.mark.parametrize("engine", [pytest.param(name, marks=mark) for name, mark in marks.items()])


without_products = on("simt", among=("simt", "cpu"))


@pytest.fixture
def call(engine):
    """Calls a gallery's kernel on `engine`, and gives the launches. The CPU has none."""

    def call(name, *arrays, arch=None):
        runner = Runner(engine, arch, simulate=True)
        runner(load(name), *arrays)
        return runner.launches

    return call


def load(name):
    return runpy.run_path(str(GALLERY / f"{name}.py"))[name]


@pytest.fixture
def normal():
    random = np.random.default_rng(0)
    return lambda *shape, scale=1, dtype="float16": (random.standard_normal(shape) * scale).astype(dtype)


def nans(*shape, dtype="float16"):
    return np.full(shape, np.nan, dtype)


def check(results, reference, *inputs, plain="float16"):
    def computed_in(dtype):
        return reference(*(x.astype(dtype) if x.dtype.kind == "f" else x for x in inputs))

    for result, exact, rounded in zip(results, computed_in("float64"), computed_in(plain), strict=True):
        assert_close(result, exact, rounded)


def assert_products(launch, engine, count):
    """The tensor cores did the work of so many products of 64x64x64."""
    assert launch.tensor_core_flops == (count * 2 * 64**3 if ENGINES[engine].tensor_cores else 0)


def assert_read_once(launch, **arrays):
    assert {name: launch.bytes_read[name] for name in arrays} == {n: x.nbytes for n, x in arrays.items()}


def assert_writes_only(launches, **arrays):
    """One kernel writes each of these once, and nothing else."""
    for launch in launches:
        assert len(launches) == 1
        assert dict(launch.bytes_written) == {name: x.nbytes for name, x in arrays.items()}


@on("wgmma")
def test_sigmoid_attention_backward(call, engine, normal):
    (q, k, v, dout), bias = normal(4, 2, 100, 64), np.float32([-4, -1])
    gradients = np.zeros(q.shape, "float32"), nans(*q.shape), nans(*q.shape), np.zeros_like(bias)
    launches = call("sigmoid_attention_backward", q, k, v, bias, dout, *gradients)
    check(gradients, references.sigmoid_attention_backward, q, k, v, bias, dout)
    for main in launches:
        # The first tile of keys meets both tiles of queries, and the second only the second.
        assert_products(main, engine, 2 * 3 * 5)
        visited = np.concatenate([q, q[:, 64:]], axis=1)
        assert_read_once(main, arg0=visited, arg1=k, arg2=v, arg4=visited)


@on("wgmma")
def test_latent_decode(call, engine, normal):
    q, cache, lengths = normal(2, 20, 576), normal(2, 80, 576), np.int32([70, 9])
    cache[0, 70:] = cache[1, 9:] = np.nan
    out = nans(2, 20, 512)
    arch = "sm_90a" if engine == "wmma" else None  # Its bounces outgrow an A100's shared memory.
    for launch in call("latent_decode", q, cache, lengths, out, arch=arch):
        assert_read_once(launch, arg0=q, arg1=cache[~np.isnan(cache)])
    check([out], references.latent_decode, q, cache, lengths)


@pytest.mark.slow
def test_latent_decode_does_not_spill_on_wgmma():
    module = tvm.build(load("latent_decode").func, target=Runner("wgmma", simulate=True).target)
    for kernel in tt.report(module).kernels:
        assert kernel.mix["HGMMA"] and kernel.spill_bytes == 0


@on("mma")
def test_linear_attention(call, normal):
    q, k, v = normal(3, 2, 150, 64, scale=0.5)
    out, final = nans(*q.shape), nans(2, 64, 64, dtype="float32")
    launches = call("linear_attention", q, k, v, out, final)
    check([out, final], references.linear_attention, q, k, v)
    assert_writes_only(launches, arg3=out, arg4=final)
    for launch in launches:
        assert_read_once(launch, arg0=q, arg1=k, arg2=v)


@on("mma")
def test_gated_delta_rule(call, normal):
    q, k, v = normal(3, 1, 150, 64)
    k += normal(64)  # Keys that are alike make the inverse matter.
    k /= np.linalg.norm(k, axis=-1, keepdims=True)
    gate, beta = (
        -abs(normal(1, 150, scale=0.03, dtype="float32")),
        np.tanh(abs(normal(1, 150, dtype="float32"))),
    )
    out, final = nans(*q.shape), nans(1, 64, 64, dtype="float32")
    launches = call("gated_delta_rule", q, k, v, gate, beta, out, final)
    check([out, final], references.gated_delta_rule, q, k, v, gate, beta)
    assert_writes_only(launches, arg5=out, arg6=final)


@without_products
def test_selective_scan(call, normal):
    (x, dt), (b, c) = normal(2, 2, 3, 150, dtype="float32"), normal(2, 2, 16, 150, dtype="float32")
    inputs, y = (x, abs(dt) / 10, -abs(normal(3, 16, dtype="float32")), b, c), np.full_like(x, np.nan)
    assert_writes_only(call("selective_scan", *inputs, y), arg5=y)
    check([y], references.selective_scan, *inputs, plain="float32")


@on("wgmma")
def test_experts(call, normal):
    x, (gate, up), down = normal(80, 72), normal(2, 3, 72, 96, scale=0.1), normal(3, 96, 72, scale=0.1)
    tokens = np.concatenate([np.arange(70) * 3 % 80, [79, 0, 3]]).astype("int32")
    inputs = x, gate, up, down, np.int32([0, 70, 70, 73]), tokens, normal(73, dtype="float32")
    out = np.zeros(x.shape, "float32")
    assert len(call("experts", *inputs, out)) <= 1
    check([out], references.experts, *inputs)


@without_products
def test_rotary_append(call, normal):
    (q, k, v), caches = normal(3, 2, 40, 64), normal(2, 7, 2, 16, 64)
    positions, slots = np.int32([*range(5, 44), 20]), np.int32([*range(69, 80), *range(28), 100])
    inputs = q, k, v, positions, slots, *caches
    before = [each.copy() for each in inputs]
    assert_writes_only(call("rotary_append", *inputs), arg0=q, arg5=k, arg6=v)
    check([q, *caches], references.rotary_append, *before)


@on("wmma")
def test_linear_cross_entropy(call, normal):
    x, w, labels = normal(70, 72), normal(150, 72, scale=0.2), np.arange(70, dtype="int32") * 17 % 150
    loss = nans(70, dtype="float32")
    assert_writes_only(call("linear_cross_entropy", x, w, labels, loss), arg3=loss)
    check([loss], references.linear_cross_entropy, x, w, labels, plain="float32")


@without_products
def test_layer_norm_backward(call, normal):
    (dy, dresidual, x), weight = normal(3, 70, 256), normal(256)
    mean, rstd = x.mean(-1, dtype="float64"), (x.var(-1, dtype="float64") + 1e-5) ** -0.5
    dx, (dweight, dbias) = nans(*x.shape), np.zeros((2, 256), "float32")
    inputs = dy, dresidual, x, weight
    for launch in call("layer_norm_backward", *inputs, *np.float32([mean, rstd]), dx, dweight, dbias):
        assert_read_once(launch, arg0=dy, arg1=dresidual, arg2=x)
    check([dx, dweight, dbias], references.layer_norm_backward, *inputs, plain="float32")


@on("wgmma")
def test_stream_k(call, engine, normal):
    # 4 tiles of 69 steps give each block 2 or 3 steps, and some blocks parts of two tiles.
    a, b, c = normal(70, 2200).round(), normal(2200, 72).round(), np.zeros((70, 72), "float32")
    for launch in call("stream_k", a, b, c):
        assert_products(launch, engine, 4 * 69 / 2)
    np.testing.assert_array_equal(c, a.astype("float64") @ b)


@on("wmma")
def test_convolution(call, normal):
    x, w, y = normal(2, 3, 70, 40).round(), normal(3, 3, 40, 24).round(), nans(2, 3, 70, 24)
    call("convolution", x, w, y)
    np.testing.assert_array_equal(y, references.convolution(x.astype("float64"), w))


def lines_of_code(path):
    """All but the imports, the docstrings, the comments and the blank lines."""
    source = path.read_text()
    lines = dict(enumerate(source.splitlines(), 1))
    for node in ast.walk(ast.parse(source)):
        is_docstring = isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)
        if is_docstring or isinstance(node, ast.Import | ast.ImportFrom):
            lines.update(dict.fromkeys(range(node.lineno, node.end_lineno + 1), ""))
    return sum(1 for line in lines.values() if line.strip() and not line.strip().startswith("#"))


def test_the_readme_counts_every_kernel():
    rows = re.findall(r"\]\((\w+\.py)\) \|[^|]*\| (\d+) \|", (GALLERY / "README.md").read_text())
    assert {name: int(count) for name, count in rows} == {
        p.name: lines_of_code(p) for p in GALLERY.glob("*.py")
    }
