"""Scan tiles in registers, one digit of their layout at a time: in a thread, by shuffles, or across warps.

After each digit, the elements are scanned within groups of neighbours, and each thread that has part of a
group knows its total. The next digit joins those groups into longer ones.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from math import prod

from tvm import tirx

from tvm_tile import ir
from tvm_tile.engines.layout import Digit, Layout
from tvm_tile.ir import Code, Expr
from tvm_tile.kernel.errors import Unsupported
from tvm_tile.kernel.steps import ScanStep

from .allocation import Memory

State = Sequence[Expr]
"""One value for each tile that is scanned together."""
WARP = 32


def scan(memory: Memory, step: ScanStep) -> Code:
    if memory.arrangement.cluster > 1:
        raise Unsupported("a scan cannot run in a cluster; give the ReduceRange cluster=1")
    return _Scan(memory, step).code()


def _by_reach(digit: Digit) -> list[Digit]:
    """A digit as several, the highest first: any part that counts warps, then each bit of the lane."""
    bits: list[Digit] = []
    while digit.in_threads and digit.stride < WARP and digit.extent > 1:
        bits.insert(0, replace(digit, extent=2))
        digit = replace(digit, extent=digit.extent // 2, stride=digit.stride * 2)
    return [digit, *bits] if digit.extent > 1 else bits


def _assign(targets: State, values: State) -> Code:
    return [ir.assign(target, value) for target, value in zip(targets, values, strict=True)]


def _variables(name: str, values: State) -> tuple[Code, State]:
    declarations, variables = zip(*(ir.variable(name, value) for value in values), strict=True)
    return declarations, variables


@dataclass(frozen=True)
class _Groups:
    """Groups of neighbours. A line is a row or a column, whichever the scan runs along."""

    layout: Layout
    """Who holds the total of each group of each line."""
    inner: Layout
    """Who holds the elements of one group."""
    total: Callable[[Expr, Expr], State]
    """Of a line and a group."""


class _Scan:
    def __init__(self, memory: Memory, step: ScanStep) -> None:
        self.memory, self.step = memory, step
        self.dtypes = [ir.dtype_of(part.tile) for part in step.parts]
        axes = memory.arrangement.layout(step.parts[0].tile.name).axes
        self.lines = axes[1 - step.axis] if len(axes) == 2 else ()
        self.digits = tuple(part for digit in axes[step.axis] for part in _by_reach(digit))

    def elements(self, line: Expr, n: Expr) -> State:
        position = [line] if len(self.step.shape) == 2 else []
        position.insert(self.step.axis, n)
        return [part.tile[tuple(position)] for part in self.step.parts]

    def merge(self, into: State, earlier: State, later: State) -> Code:
        parts = self.step.parts
        values = dict(zip((part.earlier for part in parts), earlier, strict=True))
        values |= dict(zip((part.later for part in parts), later, strict=True))
        declarations, merged = _variables("merged", [ir.substitute(part.merged, values) for part in parts])
        return declarations, _assign(into, merged)

    def turn(self, digit: Digit, n: Expr) -> Expr:
        """When the scan comes to the value `n` of a digit. It is also the value that the `n`th turn has."""
        return digit.extent - 1 - n if self.step.reverse else n

    def prepend(self, groups: _Groups, line: Expr, group: Expr, earlier: State) -> Code:
        """Merge what comes before a group into the running thread's elements of it."""

        def element(n: Expr) -> Code:
            own = self.elements(line, group * groups.inner.shape[0] + n)
            return self.merge(own, earlier, own)

        return groups.inner.each(element)

    def code(self) -> Code:
        groups = _Groups(Layout((self.lines, self.digits)).compact(), Layout(((),)), self.elements)
        code = []
        for n in reversed(range(len(self.digits))):
            declarations, longer = self.groups_of(n)
            code += [declarations, self.join(groups, longer, self.digits[n])]
            groups = longer

        def carry_on(line: Expr, group: Expr) -> Code:
            carry = [part.carry[line] for part in self.step.parts if part.carry is not None]
            declarations, total = _variables("total", groups.total(line, group))
            return declarations, self.prepend(groups, line, group, carry), self.merge(carry, carry, total)

        return code, None if self.step.parts[0].carry is None else groups.layout.each(carry_on)

    def groups_of(self, first: int) -> tuple[Code, _Groups]:
        """The groups that the digits from `first` on count through, with registers for their totals."""
        layout = Layout((self.lines, self.digits[:first])).compact()
        totals = [ir.buffer("totals", (layout.registers,), dtype) for dtype in self.dtypes]

        def total(line: Expr, group: Expr) -> State:
            return [each[layout.register(line, group)] for each in totals]

        inner = Layout((self.digits[first:],)).compact()
        return [tirx.AllocBuffer(each) for each in totals], _Groups(layout, inner, total)

    def join(self, groups: _Groups, longer: _Groups, digit: Digit) -> Code:
        if not digit.in_threads:
            return longer.layout.each(lambda *at: self.in_thread(groups, longer, digit, *at))
        if digit.stride < WARP:
            return longer.layout.each(lambda *at: self.across_lanes(groups, longer, digit, *at))
        return self.across_warps(groups, longer, digit)

    def in_thread(self, groups: _Groups, longer: _Groups, digit: Digit, line: Expr, joined: Expr) -> Code:
        running = longer.total(line, joined)

        def take(n: Expr) -> Code:
            group = joined * digit.extent + self.turn(digit, n + 1)
            declarations, total = _variables("total", groups.total(line, group))
            return (
                declarations,
                self.prepend(groups, line, group, running),
                self.merge(running, running, total),
            )

        first = groups.total(line, joined * digit.extent + self.turn(digit, 0))
        return _assign(running, first), ir.unrolled(digit.extent - 1, take)

    def across_lanes(self, groups: _Groups, longer: _Groups, bit: Digit, line: Expr, joined: Expr) -> Code:
        group, is_later = joined * 2 + bit.of_thread(), self.turn(bit, bit.of_thread()) == 1
        set_own, own = _variables("own", groups.total(line, group))
        shuffled = [tirx.op.tvm_warp_shuffle_xor(ir.u32(0xFFFFFFFF), x, bit.stride, WARP, WARP) for x in own]
        set_other, other = _variables("other", shuffled)
        total = longer.total(line, joined)
        as_later = self.prepend(groups, line, group, other), self.merge(total, other, own)
        return set_own, set_other, ir.when(is_later, as_later, self.merge(total, own, other))

    def across_warps(self, groups: _Groups, longer: _Groups, digit: Digit) -> Code:
        memory, (lines, _) = self.memory, groups.layout.shape
        sizes, count = map(ir.itemsize, self.dtypes), prod(groups.layout.shape)
        starts = [memory.per_team(("scan", n, size), count, size) for n, size in enumerate(sizes)]

        def shared(line: Expr, group: Expr) -> State:
            places = zip(self.dtypes, starts, strict=True)
            return [memory.shared(dtype)[start + group * lines + line] for dtype, start in places]

        def gather(line: Expr, joined: Expr) -> Code:
            running, own = longer.total(line, joined), joined * digit.extent + digit.of_thread()
            first = shared(line, joined * digit.extent + self.turn(digit, 0))
            set_before, before = _variables("before", running)
            own_turn = self.turn(digit, digit.of_thread())

            def take(n: Expr) -> Code:
                declarations, total = _variables(
                    "total", shared(line, joined * digit.extent + self.turn(digit, n + 1))
                )
                keep = ir.when(own_turn == n + 1, _assign(before, running))
                return declarations, keep, self.merge(running, running, total)

            return (
                [_assign(running, first), set_before, ir.unrolled(digit.extent - 1, take)],
                ir.when(own_turn > 0, self.prepend(groups, line, own, before)),
            )

        post = groups.layout.each(lambda *at: _assign(shared(*at), groups.total(*at)))
        # The first barrier waits for the threads that still read an earlier exchange.
        exchange = memory.sync(), ir.when(groups.layout.is_first_holder(), post), memory.sync()
        return exchange, longer.layout.each(gather)
