"""Quantise and pack weights for `tt.matmul`. This is done once for a model, in NumPy on the host."""

from typing import Any, NamedTuple

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from tvm_tile.schedules.matmul.quantized import FLOAT8_WORDS, check_group
from tvm_tile.schedules.matmul.quantized_op import FLOATS
from tvm_tile.schedules.matmul_plan import WEIGHT_DEPTH as DEPTH
from tvm_tile.tile.packed_weights import FLOAT8, PANEL, bits_of, in_panels, locate

from .arrays.host_copies import like, to_host


class QuantizedWeights(NamedTuple):
    """A matrix (K, N), or a stack of them, as small numbers with a scale for each `group` along K."""

    packed: Any
    """Words: int32 ones of integers, or uint32 ones of float8."""
    scales: Any
    """(groups, N). With zero points it is (2, groups, N), and they are its second half."""
    depth: int
    """K."""
    group: int | None

    @property
    def bits(self) -> int:
        return bits_of(int(self.packed.shape[-1]))

    @property
    def shape(self) -> tuple[int, ...]:
        return *map(int, self.packed.shape[:-3]), self.depth, int(self.scales.shape[-1])

    def dequantize(self) -> Any:
        """The matrix that `tt.matmul` multiplies by, in the dtype of the scales."""
        words, scales = to_host("packed", self.packed), to_host("scales", self.scales)
        if in_panels(words.shape[-1]):
            blocks, panels, _ = words.shape
            words = words.reshape(blocks, panels, 4 * self.bits, PANEL).mT
            words = words.reshape(blocks, panels * PANEL, 4 * self.bits)[:, : scales.shape[-1]]
        word, shift = _places(self.bits)
        fields = words.view(np.int32)[..., word] >> shift & 2**self.bits - 1
        *stack, blocks, columns, _ = words.shape
        values = fields.mT.reshape(*stack, blocks * DEPTH, columns)[..., : self.depth, :]
        each = _for_each_row(scales, self.depth, self.group).astype(np.float64)
        if words.dtype == FLOAT8_WORDS:
            weights = values.astype(np.uint8).view(FLOAT8).astype(np.float64) * each
        elif scales.ndim == words.ndim:
            factors, zeros = np.moveaxis(each, -3, 0)
            weights = (values - 2 ** (self.bits - 1) - zeros) * factors
        else:
            weights = (values - 2 ** (self.bits - 1)) * each
        return like(self.scales, weights.astype(scales.dtype))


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
    fields = np.rint(wide / divisors).clip(-top, top).astype(np.int16) + top + 1
    return QuantizedWeights(like(weights, _pack(fields, bits, top + 1)), like(weights, scales), depth, group)


def pack_weights(
    values: Any,
    scales: Any,
    bits: int = 4,
    group: int | tuple[int | None, int | None] | None = DEPTH,
    zeros: Any = None,
) -> QuantizedWeights:
    """Pack weights that are already quantised: `(values - zeros) * scales`, with a scale for each group.

    `values` are signed integers, or with `bits=8` they may be float8_e4m3fn. `zeros` has the shape of
    `scales` and the range of `values`, which may then also be unsigned. A `group` is that many rows of one
    column, or a block such as (128, 128). None stands for a whole axis.
    """
    group, across = group if isinstance(group, tuple) and len(group) == 2 else (group, 1)
    _check_format(bits, group)
    if across is not None and not (type(across) is int and across > 0):
        raise ValueError(f"a block's count of columns must be a positive int or None, not {across!r}")
    matrix, factors = _matrices("values", values), _matrices("scales", scales)
    if factors.dtype.name not in FLOATS:
        raise TypeError(f"scales must be {' or '.join(FLOATS)}, not {factors.dtype}")
    *stack, depth, columns = matrix.shape
    wanted = *stack, -(-depth // group) if group else 1, -(-columns // across) if across else 1
    if factors.shape != wanted:
        raise ValueError(f"scales must have the shape {wanted}, not {factors.shape}")
    if matrix.dtype.name == FLOAT8:
        words = _pack_float8(matrix, bits, zeros)
    elif zeros is None:
        words = _pack(_from_lowest(bits, values=matrix)[0], bits, 2 ** (bits - 1))
    else:
        if (points := to_host("zeros", zeros)).shape != wanted:
            raise ValueError(f"zeros must have the shape of scales, {wanted}, not {points.shape}")
        fields, points = _from_lowest(bits, values=matrix, zeros=points)
        words = _pack(fields, bits, None)
        factors = np.stack([factors, (points - 2 ** (bits - 1)).astype(factors.dtype)], axis=-3)
    by_column = factors.take(np.arange(columns) // (across or max(columns, 1)), axis=-1)
    return QuantizedWeights(like(values, words), like(values, by_column), depth, group)


def _from_lowest(bits: int, **arrays: NDArray[Any]) -> list[NDArray[Any]]:
    """Integers as counts from the start of their range. Beside zero points, that may be 0."""
    for name, array in arrays.items():
        if array.dtype.kind not in "iu":
            other = f" or {FLOAT8}" if name == "values" else ""
            raise TypeError(f"{name} must be integers{other}, not {array.dtype}")
    half, has_zeros = 2 ** (bits - 1), "zeros" in arrays
    least = min(int(each.min(initial=0)) for each in arrays.values())
    most = max(int(each.max(initial=0)) for each in arrays.values())
    lowest = 0 if has_zeros and most >= half else -half
    if not lowest <= least <= most < lowest + 2 * half:
        other = f", or all from 0 to {2 * half - 1}" if has_zeros else ""
        raise ValueError(f"{' and '.join(arrays)} of {bits} bits must lie from {-half} to {half - 1}{other}")
    return [each.astype(np.int16) - lowest for each in arrays.values()]


def _pack_float8(values: NDArray[Any], bits: int, zeros: Any) -> NDArray[Any]:
    if bits != 8 or zeros is not None:
        raise ValueError(f"{FLOAT8} values need bits=8, and have no zeros")
    if np.isnan(values).any():
        raise ValueError("values must not be NaN")
    return _pack(values.view(np.uint8), bits, 0).view(FLOAT8_WORDS)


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


def _pack(fields: NDArray[Any], bits: int, padding: int | None) -> NDArray[Any]:
    """`padding` fills the last block, and must stand for a finite weight. None repeats the last row."""
    *stack, depth, columns = fields.shape
    blocks = -(-depth // DEPTH)
    fields = fields.take(np.arange(blocks * DEPTH), axis=-2, mode="clip")
    if padding is not None:
        fields[..., depth:, :] = padding
    fields = fields.reshape(*stack, blocks, DEPTH, columns)
    words = np.zeros((*stack, blocks, 4 * bits, columns), np.uint32)
    for k, (word, shift) in enumerate(zip(*_places(bits), strict=True)):
        words[..., word, :] |= fields[..., k, :].astype(np.uint32) << np.uint32(shift)
    return words.mT.copy().view(np.int32)


def _for_each_row(scales: NDArray[Any], depth: int, group: int | None) -> NDArray[Any]:
    return scales if group is None else scales[..., np.arange(depth) // group, :]
