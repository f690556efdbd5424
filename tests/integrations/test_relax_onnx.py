"""ONNX models, through the importer and through `tvm-tile export`. ONNX's evaluator is the reference."""

import pytest

onnx = pytest.importorskip("onnx")

import numpy as np
import tvm
from onnx.reference import ReferenceEvaluator
from tvm import relax

from tests.integrations import onnx_cases
from tvm_tile.relax import DispatchTileKernels
from tvm_tile.relax.onnx import from_onnx
from tvm_tile_command import main

pytestmark = pytest.mark.slow
RANDOM = np.random.default_rng(0)
# As exporters write `(x + table[:n]).view(n * batch, -1) @ weight`.
SIZES = """
sizes (float[batch, n, 8] x) => (float[?, 4] y) {
    zero = Constant<value_ints = [0]>()
    rest = Constant<value_ints = [-1]>()
    shape = Shape(x)
    batch, n, width = Split<num_outputs = 3>(shape)
    first = Slice(table, zero, n, zero)
    sum = Add(x, first)
    rows = Mul(n, batch)
    flat = Concat<axis = 0>(rows, rest)
    matrix = Reshape(sum, flat)
    y = MatMul(matrix, weight)
}"""


def random(*shape):
    return RANDOM.standard_normal(shape, np.float32)


def model_of(text, **weights):
    model = onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["" : 24]> {text}')
    model.graph.initializer.extend(onnx.numpy_helper.from_array(x, name) for name, x in weights.items())
    return model


def check(model, *inputs):
    feeds = {info.name: each for info, each in zip(model.graph.input, inputs, strict=True)}
    mod = DispatchTileKernels()(from_onnx(model))
    for result, expected in zip(
        onnx_cases.run(mod, *inputs), ReferenceEvaluator(model).run(None, feeds), strict=True
    ):
        np.testing.assert_allclose(result, expected, atol=1e-5, strict=True)
    return mod


@pytest.fixture
def sizes_model():
    return model_of(SIZES, table=random(6, 8), weight=random(8, 4))


def test_an_exported_model_takes_any_size_that_the_graph_does(sizes_model, tmp_path, capsys):
    x, path, library = random(2, 5, 8), tmp_path / "a model.onnx", str(tmp_path / "model.so")
    (expected,) = ReferenceEvaluator(sizes_model).run(None, {"x": x})
    onnx.save(sizes_model, path, save_as_external_data=True, location="weights", size_threshold=0)
    assert main(["export", str(path), "-o", library]) == 0
    printed = capsys.readouterr().out
    assert "1 matmul" in printed and "x: float32[batch, n, 8]" in printed
    run = relax.VirtualMachine(tvm.runtime.load_module(library), tvm.cpu())["main"]
    np.testing.assert_allclose(run(tvm.runtime.tensor(x)).numpy(), expected, atol=1e-5)
    with pytest.raises(RuntimeError, match="match_cast"):  # It is longer than the table.
        run(tvm.runtime.tensor(random(1, 7, 8)))

    (tmp_path / "weights").unlink()
    with pytest.raises(ValueError, match="external data"):
        from_onnx(path)


@pytest.mark.long
def test_a_model_is_exported_for_a_gpu_as_machine_code(sizes_model, tmp_path, capsys):
    onnx.save(sizes_model, tmp_path / "m.onnx")
    assert (
        main(
            ["export", str(tmp_path / "m.onnx"), "x=2x5x8", "--arch", "sm_90a", "-o", str(tmp_path / "m.so")]
        )
        == 0
    )
    assert "for sm_90a" in capsys.readouterr().out
    library = (tmp_path / "m.so").read_bytes()
    assert b"sm_90a" in library
    assert b"__global__" not in library
    assert sizes_model.graph.initializer[1].raw_data in library


def test_attention_with_a_past_and_a_mask_whose_length_has_its_own_name():
    model = model_of("""
    g (float[b, n, 64] q, float[b, n, 16] k, bool[b, 1, n, total] mask, float[b, 1, past, 16] old)
    => (float[b, n, 64] y, float[b, 1, ?, 16] keys, float[b, 1, ?, 16] values) {
        y, keys, values = Attention<is_causal = 1, q_num_heads = 4, kv_num_heads = 1>(q, k, k, mask, old, old)
    }""")
    mask = RANDOM.random((2, 1, 3, 8)) < 0.6
    mask[1, 0, 1] = False
    assert (
        "tt_attention" in check(model, random(2, 3, 64), random(2, 3, 16), mask, random(2, 1, 5, 16)).script()
    )


def test_a_dynamically_quantised_layer_multiplies_int8():
    model = model_of(
        """g (float[b, n, 40] x) => (int32[b, n, 24] y, float scale) {
            a, scale, zero = DynamicQuantizeLinear(x)
            y = MatMulInteger(a, w, zero, zeros)
        }""",
        w=RANDOM.integers(0, 256, (40, 24), "uint8"),
        zeros=RANDOM.integers(0, 256, 24, "uint8"),
    )
    mod = check(model, random(2, 5, 40) + 1)
    assert "tt_matmul" in mod.script()
    y, scale = onnx_cases.run(mod, np.zeros((1, 2, 40), "float32"))
    assert not y.any() and scale == 1


@pytest.mark.long
@pytest.mark.parametrize("dtypes", [("uint8", "int8"), ("int8", "uint8"), ("int8", "int8")])
@pytest.mark.parametrize(
    "shapes",
    [
        [(9, 70), (70, 33), (9,), (33,)],
        [(2, 3, 9, 70), (3, 70, 33), (2, 3, 9, 1), (3, 1, 33)],
        [(70,), (2, 70, 33), (), ()],
        [(9, 70), (70,), (1,), ()],
    ],
)
def test_an_integer_product_with_any_zero_points(dtypes, shapes):
    arrays = [
        RANDOM.integers(0, 256, shape, "uint8").view(dtype)
        for shape, dtype in zip(shapes, dtypes * 2, strict=True)
    ]
    inputs = ", ".join(f"{x.dtype}{list(x.shape) or ''} x{n}" for n, x in enumerate(arrays))
    model = model_of(f"g ({inputs}) => (int32[] y) {{ y = MatMulInteger(x0, x1, x2, x3) }}")
    a, b, za, zb = (each.astype("int32") for each in arrays)
    (found,) = onnx_cases.run(DispatchTileKernels()(from_onnx(model)), *arrays)
    np.testing.assert_array_equal(found, (a - (za[:, None] if za.ndim == 1 else za)) @ (b - zb), strict=True)


def test_what_tvms_converters_get_wrong():
    model = model_of(
        """g (float[1, 2, 5] x) => (float y, float mean, float top, float pooled) {
            y, mean = LayerNormalization(x, scale)
            dead = Mul(scale, masked)
            sum = Add(x, dead)
            top = ReduceMax(sum)
            pooled = AveragePool<kernel_shape = [2], strides = [2], auto_pad = "SAME_LOWER">(x)
        }""",
        scale=np.ones(5, "float32"),
        masked=np.float32(-np.inf),
    )
    check(model, random(1, 2, 5))


@pytest.mark.parametrize(
    ("body", "arguments", "message"),
    [
        ("z = Det(x) y = mine.Thing(z)", [], "cannot be imported: Det, mine.Thing"),
        ("s = Cast<to = 7>(x) y = Reshape(x, s)", [], "Reshape node 'y': its shape must follow"),
        ("y = Relu(lost)", [], "uses 'lost' before"),
        ("y = Relu(x)", ["m=3"], "no input or open size 'm'"),
        ("y = Relu(x)", ["x=2x3"], "does not fit"),
        ("y = Relu(x)", ["n=big"], "neither a size"),
        (None, [], "is no ONNX model"),
    ],
)
def test_a_bad_model_ends_with_the_cause(body, arguments, message, tmp_path, capsys):
    path = tmp_path / "m.onnx"
    path.write_bytes(
        model_of(f"g (float[n] x) => (float y) {{ {body} }}").SerializeToString() if body else b"text"
    )
    with pytest.raises(SystemExit):
        main(["export", str(path), *arguments, "-o", str(tmp_path / "m.so")])
    assert message in capsys.readouterr().err


@pytest.mark.long
def test_onnxs_own_cases_of_attention():
    outcomes = {case.name: onnx_cases.outcome(case) for case in onnx_cases.cases("^test_attention")}
    assert outcomes and {name: each for name, each in outcomes.items() if each[0] != "right"} == {}
