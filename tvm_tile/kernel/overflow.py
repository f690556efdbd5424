"""Give one value to each of a kernel's coordinates that could overflow.

Compilers take it that none does, and so would test an index as it has wrapped, but read where it has not.
What comes from a loop's variable gets its true value, and what comes from data wraps.
"""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from math import gcd

from tvm import tirx
from tvm.sym.analyzer import ConstIntBound

from tvm_tile import ir
from tvm_tile.ir import Expr
from tvm_tile.tile.ranges import Known, Range, is_within, limits, widen
from tvm_tile.tile.sharing import inline, share
from tvm_tile.tile.sources import coordinate

from .tree import Kernel, Loop, resolve

_OUTSIDE_EITHER_WAY = -(2**31) - 2**15, 2**32 - 2**15
"""An origin in this range that wraps is outside every array, as it would be if it did not."""
_ALIGNMENT = 128


class Overflow:
    def __init__(self, kernel: Kernel, analyzer: ir.Analyzer, position: Sequence[Expr]) -> None:
        """`analyzer` knows the bounds of the variables in scope. `position` is a row and a column."""
        self.kernel, self.analyzer, self.position = kernel, analyzer, position
        self.definitions = kernel.definitions()
        self.counters = {*kernel.axes, *position}

    def add_loop(self, loop: Loop) -> None:
        self.counters.add(loop.var)
        # From the start and the count apart, the analyzer would add their greatest values.
        first, stop = self._range(loop.start)[0], self._range(ir.simplify(loop.start + loop.count))[1]
        if first < stop:
            self.analyzer.update(loop.var, ConstIntBound(first, stop - 1), True)

    def _range(self, value: Expr) -> Range:
        bound = self.analyzer.const_int_bound(resolve(value, self.definitions))
        return bound.min_value, bound.max_value

    def _known(self, node: Expr, _: Sequence[Known]) -> Known | None:
        is_element = isinstance(node, ir.Load) and (ir.array_reads(node) or self.kernel.tiles_in(node))
        if is_element or isinstance(node, ir.Call):
            return Known(node, limits(ir.dtype_of(node)), is_data=True)
        if ir.dtype_of(node) != "int32":
            return None
        low, high = self._range(node)
        is_position = ir.mentions(resolve(node, self.definitions), *self.counters)
        return Known(node, (max(low, -(2**31)), min(high, 2**31 - 1)), is_position)

    def exact(self, value: Expr) -> Expr:
        """A function's value or an index. It may be int64 where it was int32."""
        return share(widen(inline(value), self._known))

    def scalar(self, value: Expr) -> Expr:
        """What is assigned to a scalar, whose arithmetic wraps."""
        if ir.dtype_of(value) != "int32" or self._is_harmless(value):
            return value
        wrapping = widen(inline(value), lambda node, parts: _as_data(self._known(node, parts)))
        return self._aligned(share(wrapping), value)

    def window(self, window: Expr) -> Expr:
        for index in window.args[0].indices:
            is_stepped = isinstance(index, tirx.Add) and any(map(index.b.same_as, self.position))
            origin = index.a if is_stepped else index
            if not self._is_harmless(origin):
                new = self._aligned(coordinate(self.exact(origin)), origin)
                # The counts of rows and columns are made of it too.
                window = ir.rewrite(window, type(origin), partial(_replaced, origin, new))
        return window

    def _is_harmless(self, value: Expr) -> bool:
        """Whether an int32 can stay as it is, so that its steps from one iteration to the next are proved."""
        is_sum = isinstance(value, tirx.Add | tirx.Sub)
        if is_sum and not is_within(self._range(value), _OUTSIDE_EITHER_WAY):
            return False
        if is_sum:
            return self._is_harmless(value.a) and self._is_harmless(value.b)
        return ir.same(self.exact(value), value)

    def _aligned(self, new: Expr, old: Expr) -> Expr:
        """`new`, written so as to show that it is a multiple of whatever `old` is."""
        multiples = self.analyzer.modular_set(resolve(old, self.definitions))
        unit = gcd(int(multiples.coeff), int(multiples.base), _ALIGNMENT)
        return new // unit * unit


def _as_data(known: Known | None) -> Known | None:
    return known and replace(known, is_data=True)


def _replaced(old: Expr, new: Expr, node: Expr) -> Expr:
    return new if ir.same(node, old) else node
