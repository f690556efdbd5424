"""Quantise and pack weights for `tt.matmul`. This is done once for a model, in NumPy on the host."""

from typing import Any, NamedTuple

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from tvm_tile.schedules.matmul.quantized import check_group
from tvm_tile.schedules.matmul.quantized_op import FLOATS
from tvm_tile.schedules.matmul_plan import WEIGHT_DEPTH as DEPTH
from tvm_tile.tile.packed_weights import locate

from .arrays.host_copies import like, to_host


class QuantizedWeights(NamedTuple):
    """A matrix (K, N), or a stack of them, as small integers with a scale for each `group` along K."""

    packed: Any
    scales: Any
    depth: int
    """K."""
    group: int | None

    @property
    def bits(self) -> int:
        return int(self.packed.shape[-1]) // 4

    @property
    def shape(self) -> tuple[int, ...]:
        *stack, _, columns, _ = map(int, self.packed.shape)
        return *stack, self.depth, columns

    def dequantize(self) -> Any:
        """The matrix that `tt.matmul` multiplies by, in the dtype of the scales."""
        words, scales = to_host("packed", self.packed), to_host("scales", self.scales)
        word, shift = _places(self.bits)
        fields = words[..., word] >> shift & 2**self.bits - 1
        *stack, blocks, columns, _ = words.shape
        values = fields.mT.reshape(*stack, blocks * DEPTH, columns)[..., : self.depth, :]
        each = _for_each_row(scales, self.depth, self.group).astype(np.float64)
        return like(self.scales, ((values - 2 ** (self.bits - 1)) * each).astype(scales.dtype))


def quantize(weights: Any, bits: int = 4, group: int | None = DEPTH) -> QuantizedWeights:
    """Round weights of shape (K, N) to `bits` bits. Each `group` of a column, or all of it, has one scale.

    A group's largest magnitude becomes the largest positive integer. The result's arrays are of the same
    kind as `weights`, and on the same device. A stack (groups, K, N) serves `tt.grouped_matmul`.
    """
    _check_format(bits, group)
    matrix = _matrices("weights", weights)
    if matrix.dtype.name not in FLOATS:
        raise TypeError(f"weights must be {' or '.join(FLOATS)}, not {matrix.dtype}")
    wide, top = matrix.astype(np.promote_types(matrix.dtype, np.float32)), 2 ** (bits - 1) - 1
    if not np.isfinite(wide).all():
        raise ValueError("weights must be finite")
    depth = wide.shape[-2]
    if group is None:
        largest = np.abs(wide).max(axis=-2, keepdims=True, initial=0)
    else:
        largest = np.maximum.reduceat(np.abs(wide), np.arange(0, depth, group), axis=-2)
    scales = (largest / top).astype(matrix.dtype)
    # Step to the next float if rounding left a subnormal scale too small, or a large one overflowing.
    exact, patterns = scales.astype(np.float64), scales.view(f"i{scales.itemsize}")
    patterns += exact < largest.astype(np.float64) / (top + 0.5)
    patterns -= exact >= float(ml_dtypes.finfo(scales.dtype).max) / top
    divisors = _for_each_row(np.where(scales == 0, 1, scales.astype(wide.dtype)), depth, group)
    values = np.rint(wide / divisors).clip(-top, top).astype(np.int8)
    return QuantizedWeights(like(weights, _pack(values, bits)), like(weights, scales), depth, group)


def pack_weights(values: Any, scales: Any, bits: int = 4, group: int | None = DEPTH) -> QuantizedWeights:
    """Pack weights that are already quantised: `values[k, n] * scales[k // group, n]`, with signed values."""
    _check_format(bits, group)
    integers, factors, half = _matrices("values", values), _matrices("scales", scales), 2 ** (bits - 1)
    if integers.dtype.kind not in "iu":
        raise TypeError(f"values must be integers, not {integers.dtype}")
    if factors.dtype.name not in FLOATS:
        raise TypeError(f"scales must be {' or '.join(FLOATS)}, not {factors.dtype}")
    if integers.size and not -half <= int(integers.min()) <= int(integers.max()) < half:
        raise ValueError(f"values of {bits} bits must lie from {-half} to {half - 1}")
    *stack, depth, columns = integers.shape
    if factors.shape != (wanted := (*stack, -(-depth // group) if group else 1, columns)):
        raise ValueError(f"scales must have the shape {wanted}, not {factors.shape}")
    return QuantizedWeights(like(values, _pack(integers, bits)), like(values, factors.copy()), depth, group)


def _matrices(name: str, array: Any) -> NDArray[Any]:
    matrices = to_host(name, array)
    if matrices.ndim not in (2, 3):
        raise ValueError(f"{name} must have two axes, or three for a stack, not the shape {matrices.shape}")
    return matrices


def _check_format(bits: int, group: int | None) -> None:
    if type(bits) is not int or bits not in (4, 8):
        raise ValueError(f"bits must be 4 or 8, not {bits!r}")
    check_group(group)


def _places(bits: int) -> tuple[NDArray[Any], NDArray[Any]]:
    word, shift, half = locate(np.arange(DEPTH, dtype=np.int32), bits)
    return word, shift + 16 * half


def _pack(values: NDArray[Any], bits: int) -> NDArray[Any]:
    *stack, depth, columns = values.shape
    blocks = -(-depth // DEPTH)
    padded = np.pad(values.astype(np.int16), [*((0, 0) for _ in stack), (0, blocks * DEPTH - depth), (0, 0)])
    fields = (padded + 2 ** (bits - 1)).reshape(*stack, blocks, DEPTH, columns)
    words = np.zeros((*stack, blocks, 4 * bits, columns), np.uint32)
    for k, (word, shift) in enumerate(zip(*_places(bits), strict=True)):
        words[..., word, :] |= fields[..., k, :].astype(np.uint32) << np.uint32(shift)
    return words.mT.copy().view(np.int32)


def _for_each_row(scales: NDArray[Any], depth: int, group: int | None) -> NDArray[Any]:
    return scales if group is None else scales[..., np.arange(depth) // group, :]
