"""Comparisons and selection."""

from collections.abc import Callable

import numpy as np

from tvm_tile.sim.decoder import Decoder, Reader, Run, handles
from tvm_tile.sim.machine import Machine
from tvm_tile.sim.scalar_types import DTYPES, FLOATS, PAIRS, Array, is_float, select

from .floating import Format

Test = Callable[[Array, Array], Array]

_INTEGER_TESTS: dict[str, Test] = {
    "eq": np.equal,
    "ne": np.not_equal,
    "lt": np.less,
    "le": np.less_equal,
    "gt": np.greater,
    "ge": np.greater_equal,
    "lo": np.less,
    "ls": np.less_equal,
    "hi": np.greater,
    "hs": np.greater_equal,
}
_FLOAT_TESTS: dict[str, Test] = _INTEGER_TESTS | {
    "ne": lambda a, b: (a < b) | (a > b),
    "equ": lambda a, b: ~((a < b) | (a > b)),
    "neu": np.not_equal,
    "ltu": lambda a, b: ~(a >= b),
    "leu": lambda a, b: ~(a > b),
    "gtu": lambda a, b: ~(a <= b),
    "geu": lambda a, b: ~(a < b),
    "num": lambda a, b: ~(np.isnan(a) | np.isnan(b)),
    "nan": lambda a, b: np.isnan(a) | np.isnan(b),
}
_COMBINATIONS: dict[str, Test] = {"and": np.logical_and, "or": np.logical_or, "xor": np.logical_xor}
_CLASSES: dict[str, Callable[[Array], Array]] = {
    "finite": np.isfinite,
    "infinite": np.isinf,
    "number": lambda a: ~np.isnan(a),
    "notanumber": np.isnan,
    "normal": lambda a: np.isfinite(a) & ((a == 0) | (np.abs(a) >= np.finfo(a.dtype).smallest_normal)),
    "subnormal": lambda a: (a != 0) & (np.abs(a) < np.finfo(a.dtype).smallest_normal),
}


def _comparison(d: Decoder) -> Reader:
    if any(map(is_float, d.modifiers)):
        test, format_ = _FLOAT_TESTS[d.choice(*_FLOAT_TESTS)], Format(d)
        a, b = format_.reader(d.operands[1]), format_.reader(d.operands[2])
    else:
        test, type_ = _INTEGER_TESTS[d.choice(*_INTEGER_TESTS)], d.type()
        a, b = d.reader(d.operands[1], type_), d.reader(d.operands[2], type_)
    return lambda m: test(a(m), b(m))


def _combination(d: Decoder) -> Callable[[Machine, Array], Array]:
    name = d.option(*_COMBINATIONS)
    if name is None:
        return lambda m, holds: holds
    combine, other = _COMBINATIONS[name], d.reader(d.operands[3], "pred")
    return lambda m, holds: combine(holds.T, other(m)).T


@handles("setp")
def set_predicate(d: Decoder) -> Run:
    compare, combine = _comparison(d), _combination(d)
    writers = [d.writer(x) for x in d.items(d.operands[0])]
    if len(writers) == 1:
        return lambda m: writers[0](m, combine(m, compare(m)))

    def run(m: Machine) -> None:
        holds = compare(m)
        outcomes = holds.T.copy() if holds.ndim == 2 else (holds, ~holds)
        for write, value in zip(writers, [combine(m, outcome) for outcome in outcomes], strict=True):
            write(m, value)

    return run


@handles("set")
def set_value(d: Decoder) -> Run:
    type_ = d.type()
    if not any(modifier in DTYPES for modifier in d.modifiers):
        d.modifiers.append(type_)
    compare, combine = _comparison(d), _combination(d)
    size = DTYPES[type_].itemsize

    def result(holds: Array) -> Array:
        if is_float(type_):
            values = holds.astype(FLOATS[PAIRS.get(type_, type_)], order="C")
        else:
            values = -holds.astype(f"i{size // holds.ndim}", order="C")
        return values.reshape(-1).view(DTYPES[type_])

    return d.apply(result, [lambda m: combine(m, compare(m))])


@handles("selp")
def select_by_predicate(d: Decoder) -> Run:
    return d.compute(lambda a, b, holds: select(holds, a, b), *[d.type()] * 2, "pred")


@handles("slct")
def select_by_sign(d: Decoder) -> Run:
    return d.compute(lambda a, b, c: select(c >= 0, a, b), *[d.type()] * 2, d.type())


@handles("testp")
def classify(d: Decoder) -> Run:
    return d.compute(_CLASSES[d.choice(*_CLASSES)], d.type())
