"""`tt.matmul` on arrays."""

from typing import Any, Literal

from tvm_tile.schedules import Matmul, MatmulPlan, PrepackedMatmul, PrepackedPlan, QuantizedMatmul

from .call.array_call import ArrayCall
from .prepack import PrepackedWeights
from .quantize import QuantizedWeights

_matmul, _quantized_matmul = ArrayCall(Matmul), ArrayCall(QuantizedMatmul)
_prepacked_matmul = ArrayCall(PrepackedMatmul)
_WEIGHTS = (QuantizedWeights, PrepackedWeights)


@_matmul.public
def matmul(
    a: Any,
    b: Any,
    bias: Any = None,
    epilogue: Any = None,
    out_dtype: Any = None,
    precision: Literal["full", "tf32", "int8"] = "full",
    *,
    scale_a: Any = None,
    scale_b: Any = None,
    gate: Any = None,
    residual: Any = None,
    out: Any = None,
    engine: str | None = None,
    plan: MatmulPlan | PrepackedPlan | None = None,
) -> Any:
    """`epilogue(a @ b * scale_a * scale_b + bias) * gate + residual`, with the shapes of `numpy.matmul`.

    `bias`, `gate` and `residual` broadcast to the result, `scale_a` to (..., M, 1) and `scale_b` to
    (..., 1, N). `epilogue` is "relu", "gelu", "gelu_tanh", "silu" or a function of one TIR expression.

    `precision="tf32"` lets tensor cores multiply float32. Shorter floats accumulate in float32. int8
    accumulates in int32, which is its result's dtype unless it is scaled. `b` may be weights from
    `tt.prepack` or `tt.quantize`. With the latter, `precision="int8"` lets the CPU round `a` to int8.
    """
    if type(a) in _WEIGHTS:
        raise TypeError(
            "only b can be quantised or prepacked weights; for `w @ x`, pack `w.T` and multiply `x.T` by it"
        )
    if type(b) not in _WEIGHTS:
        return _matmul.run(locals())
    if scale_a is not None or scale_b is not None:
        raise ValueError("scale_a and scale_b do not apply to quantised or prepacked weights")
    if type(b) is PrepackedWeights:
        if precision != "full":
            raise ValueError(f"precision must be 'full' for prepacked weights, not {precision!r}")
        return _prepacked_matmul.run(locals() | {"b": b.panels, "columns": b.columns})
    return _quantized_matmul.run(
        locals() | {"b": b.packed, "scales": b.scales, "depth": b.depth, "group": b.group}
    )
