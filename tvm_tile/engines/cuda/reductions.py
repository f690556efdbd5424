"""Reduce a tile: within each thread, then by shuffles, then across warps and a cluster's blocks.

A line is a row or a column, whichever becomes one result. `i` counts the lines, and `j` runs along one.
"""

from collections.abc import Callable, Hashable, Sequence
from math import ceil, gcd

from tvm import tirx

from tvm_tile import ir
from tvm_tile.engines.instructions import lane, thread
from tvm_tile.engines.layout import Layout
from tvm_tile.ir import Code, Expr
from tvm_tile.kernel.steps import (
    ReduceStep,
)

from .allocation import Memory
from .cluster import Cluster, Exchange, from_word, to_word, word_dtype
from .device_functions import reduce_warp

FEW_PARTS = 8
"""Every thread reads up to this many parts of a line itself. More are dealt out to a warp's lanes."""
FEW_PARTIALS = 32

State = Sequence[Expr]


def reduce(memory: Memory, step: ReduceStep, cluster: Cluster | None = None) -> Code:
    reduction = Reduction(memory, step)
    code = [[tirx.AllocBuffer(each) for each in reduction.partial], reduction.lines.each(reduction.in_warp)]
    if cluster and step.axis == 1:  # A cluster's blocks share the columns out.
        return code, reduction.across_blocks(cluster)
    if reduction.parts > 1:
        return code, reduction.across_warps()
    return code, reduction.lines.each(lambda i: reduction.merge(reduction.results(i), reduction.own(i)))


class Reduction:
    """Each warp that holds some of a line makes one part of its result."""

    def __init__(self, memory: Memory, step: ReduceStep) -> None:
        self.memory = memory
        self.reduced = step.parts
        self.targets = [each.result for each in step.parts]
        self.tiles = [each.tile for each in step.parts]
        self.dtypes = [ir.dtype_of(target) for target in self.targets]
        layout = memory.arrangement.layout(self.tiles[0].name)
        self.axis = step.axis
        layout = layout if step.axis == 1 else layout.T
        self.lines, self.along = layout.rows(), Layout(layout.axes[1:])
        self.partial = [ir.buffer("partial", (self.lines.registers,), dtype) for dtype in self.dtypes]

        self.lane_bits: list[int] = []
        """The bits of a lane's index that tell a line's elements apart."""
        self.parts, self.part = 1, ir.i32(0)
        for digit in self.along.axes[0]:
            if digit.in_threads:
                lanes = max(1, min(digit.extent, 32 // digit.stride))
                self.lane_bits += [digit.stride << n for n in range(lanes.bit_length() - 1)]
                self.part += digit.of_thread() // lanes * self.parts
                self.parts *= digit.extent // lanes
        self.partials = self.parts * self.lines.shape[0]
        self.runs_once = memory.runs_once(step)

    def own(self, i: Expr) -> State:
        return [each[self.lines.register(i)] for each in self.partial]

    def results(self, i: Expr) -> State:
        return [target[i] for target in self.targets]

    def merge(self, into: State, other: State) -> Code:
        old = dict(zip(self.targets, into, strict=True))
        new = dict(zip((each.element for each in self.reduced), other, strict=True))
        code, results = [], []
        for each in self.reduced:
            value = ir.rewrite(each.merged, ir.Load, lambda load: old.get(load.source, load))
            declaration, result = ir.variable("merged", ir.substitute(value, new))
            code.append(declaration)
            results.append(result)
        return code, _assign(into, results)

    def take(self, i: Expr, values: State, is_first: Expr) -> Code:
        return ir.when(is_first, _assign(self.own(i), values), self.merge(self.own(i), values))

    def warp_operation(self) -> str | None:
        """Which of `min` and `max` the merge is, if it is no more than that, and of int32."""
        merged = self.reduced[0].merged
        if self.dtypes != ["int32"] or not isinstance(merged, tirx.Min | tirx.Max):
            return None
        is_old = isinstance(merged.a, ir.Load) and merged.a.source.same_as(self.targets[0])
        return type(merged).__name__.lower() if is_old and merged.b.same_as(self.reduced[0].element) else None

    def shuffle(self, i: Expr, bits: Sequence[int]) -> Code:
        """Merge the lanes whose indices differ only in `bits`."""
        if len(bits) == 5 and (operation := self.warp_operation()):
            (own,) = self.own(i)
            return ir.assign(own, reduce_warp(operation, own))
        code = []
        for bit in bits:
            shuffled = [tirx.op.tvm_warp_shuffle_xor(ir.u32(0xFFFFFFFF), x, bit, 32, 32) for x in self.own(i)]
            declarations, others = zip(*(ir.variable("other", each) for each in shuffled), strict=True)
            code += [declarations, self.merge(self.own(i), others)]
        return code

    def in_thread(self, i: Expr) -> Code:
        def take(j: Expr) -> Code:
            position = (i, j) if self.axis == 1 else (j, i)
            return self.take(i, [tile[position] for tile in self.tiles], self.along.register(j) == 0)

        return self.along.each(take)

    def in_warp(self, i: Expr) -> Code:
        return self.in_thread(i), self.shuffle(i, self.lane_bits)

    def shared(self, owner: Hashable, dtypes: Sequence[str], part: Expr, i: Expr) -> State:
        """Where a part of line `i` waits, in the shared memory of `owner`."""
        # Neighbouring threads keep the same register in neighbouring words, which are in different banks.
        holder, holders = ir.i32(0), 1
        for digit in self.lines.axes[0]:
            if digit.in_threads:
                holder, holders = holder * digit.extent + digit.of_thread(), holders * digit.extent
        index = part * self.lines.shape[0] + self.lines.register(i) * holders + holder
        found = []
        for n, dtype in enumerate(dtypes):
            size = ir.itemsize(dtype)
            start = self.memory.per_team((owner, n, size), self.partials, size)
            found.append(self.memory.shared(dtype)[start + index])
        return found

    def gather(self, read: Callable[[Expr, Expr], State]) -> Code:
        """Merge `read(part, i)` of every part into the results, in an order that never changes."""
        if self.parts <= FEW_PARTS or len(self.lane_bits) < 5:
            return ir.loop(
                self.parts, lambda part: self.lines.each(lambda i: self.merge(self.results(i), read(part, i)))
            )
        lanes = gcd(self.parts, 32)

        def line(i: Expr) -> Code:
            return (
                [
                    self.take(i, read(n * lanes + lane() % lanes, i), n == 0)
                    for n in range(self.parts // lanes)
                ],
                self.shuffle(i, [bit for bit in self.lane_bits if bit < lanes]),
                self.merge(self.results(i), self.own(i)),
            )

        return self.lines.each(line)

    def across_warps(self) -> Code:
        # A small one that runs once has memory of its own, which no thread can still be reading.
        is_alone = self.runs_once and self.partials <= FEW_PARTIALS

        def shared(part: Expr, i: Expr) -> State:
            return self.shared(self if is_alone else "reduction", self.dtypes, part, i)

        post = self.lines.each(lambda i: _assign(shared(self.part, i), self.own(i)))
        is_first = thread() & sum(self.lane_bits) == 0
        sync = self.memory.sync()
        return None if is_alone else sync, ir.when(is_first, post), sync, self.gather(shared)

    def across_blocks(self, cluster: Cluster) -> Code:
        exchange, words = Exchange(cluster), [word_dtype(dtype) for dtype in self.dtypes]

        def shared(part: Expr, i: Expr) -> State:
            return self.shared(exchange, words, part, i)

        def send(rank: Expr, i: Expr) -> Code:
            pairs = zip(shared(self.part, i), self.own(i), strict=True)
            return [exchange.send(rank, target, to_word(value)) for target, value in pairs]

        def read(part: Expr, i: Expr) -> State:
            return [from_word(*pair) for pair in zip(self.dtypes, shared(part, i), strict=True)]

        # The lanes that hold the same part each take other blocks.
        senders = 2 ** len(self.lane_bits)
        sender = sum((lane() // bit % 2 * 2**n for n, bit in enumerate(self.lane_bits)), ir.i32(0))

        def send_all(n: Expr) -> Code:
            rank = n * senders + sender
            return ir.when(rank < cluster.blocks, self.lines.each(lambda i: send(rank, i)))

        sends = ir.unrolled(ceil(cluster.blocks / senders), send_all)
        return exchange.run(sends, self.partials * sum(map(ir.itemsize, words))), self.gather(read)


def _assign(targets: State, values: State) -> Code:
    return [ir.assign(target, value) for target, value in zip(targets, values, strict=True)]
