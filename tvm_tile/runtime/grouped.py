"""`tt.grouped_matmul` on arrays."""

from typing import Any, Literal

from tvm_tile.schedules import GroupedMatmul, MatmulPlan, QuantizedGroupedMatmul

from .call.array_call import ArrayCall
from .prepack import PrepackedWeights
from .quantize import QuantizedWeights

_grouped, _quantized = ArrayCall(GroupedMatmul), ArrayCall(QuantizedGroupedMatmul)


@_grouped.public
def grouped_matmul(
    a: Any,
    b: Any,
    offsets: Any,
    out_dtype: Any = None,
    precision: Literal["full", "tf32", "int8"] = "full",
    *,
    out: Any = None,
    engine: str | None = None,
    plan: MatmulPlan | None = None,
) -> Any:
    """Each group of the rows of `a`, of shape (rows, K), times its own matrix of `b`, (groups, K, N).

    Group g has the rows from `offsets[g]` to `offsets[g + 1]`, which may be none. The offsets rise from 0 to
    the count of rows, and are read only on the device. `b` may be weights that `tt.quantize` made of such a
    stack. `out_dtype` and `precision` are those of `tt.matmul`.
    """
    if type(b) is PrepackedWeights:
        raise TypeError("b must be an array or quantised weights; prepacked ones serve only tt.matmul")
    if type(b) is not QuantizedWeights:
        return _grouped.run(locals())
    return _quantized.run(locals() | {"b": b.packed, "scales": b.scales, "depth": b.depth, "group": b.group})
