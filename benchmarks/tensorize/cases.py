"""Functions from TOPI and from Relax's legaliser. Each is made for a dtype and for some shapes."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from tvm import relax, te, tirx, topi
from tvm.relax import op as R

Shapes = Sequence[Sequence[int]]


class Case(NamedTuple):
    make: Callable[[Shapes, str], Any]
    large: Shapes
    """For the CPU."""
    small: Shapes
    """For the simulator."""
    exact: Callable[..., Any] | None = None
    """The result in float64, if TVM cannot make the function for that."""


def _layer_norm(x: Any, weight: Any, bias: Any) -> Any:
    x = x.astype("float64")
    return (x - x.mean(-1, keepdims=True)) / (x.var(-1, keepdims=True) + 1e-5) ** 0.5 * weight + bias


def from_topi(compute: Callable[..., Any], only: str | None = None) -> Callable[[Shapes, str], Any]:
    def make(shapes: Shapes, dtype: str) -> Any:
        inputs = [te.placeholder(shape, only or dtype, name=f"x{n}") for n, shape in enumerate(shapes)]
        return te.create_prim_func([*inputs, compute(*inputs)])

    return make


def from_relax(compute: Callable[..., Any]) -> Callable[[Shapes, str], Any]:
    """The one function into which Relax legalises and fuses some ops."""

    def make(shapes: Shapes, dtype: str) -> Any:
        builder = relax.BlockBuilder()
        inputs = [relax.Var(f"x{n}", relax.TensorType(shape, dtype)) for n, shape in enumerate(shapes)]
        with builder.function("main", inputs):
            with builder.dataflow():
                result = builder.emit_output(compute(*inputs))
            builder.emit_func_output(result)
        module = relax.transform.DeadCodeElimination()(relax.get_pipeline("zero")(builder.get()))
        (func,) = (each for each in module.functions.values() if isinstance(each, tirx.PrimFunc))
        return func.with_attr("global_symbol", "main")

    return make


CASES = {
    "matmul, bias, GELU": Case(
        from_relax(lambda x, w, b: R.nn.gelu(R.matmul(x, w) + b)),
        [(4, 96, 768), (768, 1024), (1024,)],
        [(2, 20, 48), (48, 40), (40,)],
    ),
    "broadcast matmul, residual": Case(
        from_relax(lambda a, b, r: R.matmul(a, b) + r),
        [(4, 1, 200, 320), (6, 320, 176), (4, 6, 200, 176)],
        [(2, 1, 20, 32), (3, 32, 24), (2, 3, 20, 24)],
    ),
    "einsum bqhd,bkhd->bhqk": Case(
        from_relax(lambda q, k: R.einsum((q, k), "bqhd,bkhd->bhqk")),
        [(2, 384, 8, 64)] * 2,
        [(2, 24, 3, 16)] * 2,
    ),
    "conv2d NHWC, stride 2, SiLU": Case(
        from_relax(lambda x, w: R.nn.silu(R.nn.conv2d(x, w, 2, 1, data_layout="NHWC", kernel_layout="HWIO"))),
        [(2, 56, 56, 64), (3, 3, 64, 128)],
        [(2, 9, 9, 8), (3, 3, 8, 24)],
    ),
    "conv2d in 4 groups": Case(
        from_relax(lambda x, w: R.nn.conv2d(x, w, padding=1, groups=4)),
        [(2, 256, 28, 28), (256, 64, 3, 3)],
        [(1, 16, 7, 7), (32, 4, 3, 3)],
    ),
    "conv1d, dilated": Case(
        from_relax(lambda x, w: R.nn.conv1d(x, w, padding=4, dilation=2)),
        [(2, 128, 1000), (192, 128, 5)],
        [(2, 6, 30), (20, 6, 5)],
    ),
    "conv2d_transpose": Case(
        from_relax(lambda x, w: R.nn.conv2d_transpose(x, w, 2, 1)),
        [(1, 128, 16, 16), (128, 96, 4, 4)],
        [(1, 6, 4, 4), (6, 20, 4, 4)],
    ),
    "conv3d": Case(
        from_topi(lambda x, w: topi.nn.conv3d_ncdhw(x, w, 1, 1, 1, 1)),
        [(1, 32, 8, 28, 28), (64, 32, 3, 3, 3)],
        [(1, 3, 4, 5, 5), (20, 3, 3, 3, 3)],
    ),
    "dense, int8": Case(
        from_topi(lambda x, w: topi.nn.dense(x, w, out_dtype="int32"), only="int8"),
        [(384, 1024), (768, 1024)],
        [(20, 64), (24, 64)],
    ),
    "batch_matmul, transposed": Case(
        from_topi(lambda a, b: topi.nn.batch_matmul(a, b, transpose_a=True, transpose_b=True)),
        [(12, 256, 192), (12, 320, 256)],
        [(3, 32, 24), (3, 40, 32)],
    ),
    "tensordot over two axes": Case(
        from_topi(lambda a, b: topi.tensordot(a, b, ((1, 3), (2, 0)))),
        [(20, 24, 20, 32), (32, 480, 24)],
        [(4, 3, 5, 8), (8, 24, 3)],
    ),
    "matrix times vector": Case(from_relax(R.matmul), [(2048, 2048), (2048,)], [(40, 200), (200,)]),
    "depthwise conv2d": Case(
        from_topi(lambda x, w: topi.nn.depthwise_conv2d_nchw(x, w, 1, 2, 1)),
        [(1, 96, 56, 56), (96, 1, 5, 5)],
        [(1, 3, 9, 9), (3, 1, 5, 5)],
    ),
    "softmax": Case(from_relax(R.nn.softmax), [(8, 256, 1000)], [(2, 5, 70)]),
    "layer_norm": Case(
        from_relax(lambda x, g, b: R.nn.layer_norm(x, g, b, -1)),
        [(2048, 768), (768,), (768,)],
        [(9, 80), (80,), (80,)],
        _layer_norm,
    ),
    "mean of each channel": Case(
        from_relax(lambda x: R.mean(x, (0, 2, 3))), [(16, 64, 40, 40)], [(4, 5, 7, 7)]
    ),
}
