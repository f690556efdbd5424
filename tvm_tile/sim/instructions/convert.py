"""Conversions between scalar types."""

from collections.abc import Callable
from typing import Any

import ml_dtypes
import numpy as np

from tvm_tile.sim.decoder import Decoder, Run, handles
from tvm_tile.sim.scalar_types import (
    DTYPES,
    FLOATS,
    PAIRS,
    Array,
    bits_of,
    flush,
    is_float,
    narrow,
    saturate,
    two_sum,
    widen,
)

from .floating import ROUNDINGS

_TO_WHOLE = {"rni": np.rint, "rzi": np.trunc, "rmi": np.floor, "rpi": np.ceil}
_TF32_SPARE = 0x1FFF  # the bits of an f32 that tf32 lacks


@handles("cvt", floats=False)
def convert_integer(d: Decoder) -> Run:
    dtype, source = DTYPES[d.type()], d.type()
    if not d.flag("sat"):
        return d.compute(lambda a: a.astype(dtype), source)
    to, had = np.iinfo(dtype), np.iinfo(DTYPES[source])
    return d.compute(lambda a: a.clip(max(to.min, had.min), min(to.max, had.max)).astype(dtype), source)


@handles("cvt.pack")
def pack_saturated(d: Decoder) -> Run:
    d.choice("sat")
    dtype, types = DTYPES[d.type()], [d.type(), "s32"]
    info, width = np.iinfo(dtype), 8 * dtype.itemsize
    if width == 8:
        types.append(d.type())

    def result(a: Array, b: Array, rest: Array | int = 0) -> Array:
        high, low = (bits_of(x.clip(info.min, info.max).astype(dtype)).astype(np.uint32) for x in (a, b))
        return np.asarray(rest << 2 * width | high << width | low)

    return d.compute(result, *types)


@handles("cvt", floats=True)
def convert_float(d: Decoder) -> Run:
    target, source = d.type(), d.type()
    flushes, whole = d.flag("ftz"), d.option(*_TO_WHOLE)
    to_target = _to_float(d, target, flushes) if is_float(target) else _to_integer(d, DTYPES[target])

    def convert(a: Array) -> Array:
        if not is_float(source):
            return to_target(a)
        a = widen(a.view(FLOATS[PAIRS.get(source, source)]))
        a = flush(a) if flushes and source == "f32" else a
        return to_target(_TO_WHOLE[whole](a) if whole else a)

    def convert_two(high: Array, low: Array) -> Array:
        upper, lower = bits_of(convert(high)), bits_of(convert(low))
        return np.asarray(upper.astype(DTYPES[target]) << 8 * lower.itemsize | lower)

    if target not in PAIRS:
        return d.compute(convert, source)
    if source in PAIRS:
        return d.compute(lambda a: convert(a).view(DTYPES[target]), source)
    return d.compute(convert_two, source, source)


def _to_integer(d: Decoder, dtype: np.dtype[Any]) -> Callable[[Array], Array]:
    d.flag("sat")  # always so
    info = np.iinfo(dtype)

    def to_target(a: Array) -> Array:
        a = np.where(np.isnan(a), 0, np.maximum(a, info.min))
        return np.where(a >= float(info.max + 1), dtype.type(info.max), a.astype(dtype))

    return to_target


def _to_float(d: Decoder, target: str, flushes: bool) -> Callable[[Array], Array]:
    dtype = FLOATS[PAIRS.get(target, target)]
    roundings = (*ROUNDINGS, "rna") if target == "tf32" else ROUNDINGS
    mode = d.option(*roundings) or "rn"
    saturates, rectifies, finite = d.flag("sat"), d.flag("relu"), d.flag("satfinite")
    largest = float(ml_dtypes.finfo(dtype).max) if target != "tf32" else (2 - 2.0**-10) * 2.0**127

    def to_target(a: Array) -> Array:
        residue = None
        if a.dtype.kind in "iu" and (mode != "rn" or dtype.itemsize < 4):
            top = a >> 16 << 16 if a.itemsize == 8 else a  # f64 is too short for a 64-bit integer
            a, residue = two_sum(top.astype(np.float64), (a - top).astype(np.float64))
        if saturates or rectifies:
            a = saturate(a) if saturates else np.maximum(a, 0)
        if finite:
            a = a.clip(-largest, largest)
        if target == "tf32":
            return _to_tf32(a, mode)
        result = narrow(a, dtype, mode, residue)
        return flush(result) if flushes and target == "f32" else result

    return to_target


def _to_tf32(a: Array, mode: str) -> Array:
    bits = bits_of(a)
    nudge = {"rna": 0x1000, "rn": 0xFFF + (bits >> 13 & 1)}.get(mode, 0)
    return np.where(np.isnan(a), np.uint32(0x7FFFE000), (bits + nudge | _TF32_SPARE) ^ _TF32_SPARE)
