"""Rings of operand slots that a producer fills and consumers empty, ordered by mbarriers."""

from collections.abc import Collection
from typing import NamedTuple

from tvm import tirx

from tvm_tile import ir
from tvm_tile.engines.cuda import copies, tma
from tvm_tile.engines.cuda.allocation import Memory, Region
from tvm_tile.engines.instructions import elect, lane, ptx, thread
from tvm_tile.ir import Code, Expr
from tvm_tile.kernel.steps import (
    CopyStep,
)
from tvm_tile.kernel.tree import Loop, resolve
from tvm_tile.tile.primitives import OPERANDS

from .short_rows import ShortRows

_LONGEST_UNROLLED_ROW = 512
"""In bytes. For a longer row, a producer would keep so many panels' addresses that it spilled."""

PRODUCERS = 128
"""The threads that fill a slot when TMA cannot."""


def by_one_producer(memory: Memory, code: Code) -> Code:
    """`code` in the one thread that drives TMA."""
    return ir.when(memory.warp == memory.warps, ir.when(elect(), code))


class Transfer(NamedTuple):
    """How a load reaches its slot."""

    step: CopyStep
    box: tma.Box | None
    multicast: bool
    """Whether both blocks of a cluster need the window, so that each loads half of it for both."""


class Ring:
    """The operands that are first needed together and last needed together."""

    def __init__(
        self,
        memory: Memory,
        maps: tma.TensorMaps,
        loads: list[CopyStep],
        stages: int,
        may_share: bool,
        loop: Loop | None,
    ):
        self.memory, self.loads, self.stages = memory, loads, stages
        self.slot, self.phase, self.freed = (memory.variable(name, 0) for name in ("slot", "phase", "freed"))
        self.short: dict[str, ShortRows] = {}
        """By their tiles' names, the loads that may reach past their arrays' last rows."""
        self.transfers = [self._transfer(maps, step, may_share, loop) for step in loads]
        self.multicast = any(each.multicast for each in self.transfers)
        self.copies: list[tuple[Expr, copies.Copy]] = []
        """What threads copy, each with its condition."""
        for step, box, _ in self.transfers:
            if box is None or not box.always_clips:
                copy = copies.Copy(memory, step, thread() % PRODUCERS, PRODUCERS, self._is_tf32(step))
                self.copies.append((tirx.Not(box.clips) if box else True, copy))
        self.needs_threads = bool(self.copies)
        is_by_cp_async = all(needed is True and copy.vectors for needed, copy in self.copies)
        self.runs_ahead = self.needs_threads and is_by_cp_async and memory.kernel.options.run_ahead
        """Whether cp.async signals the slot's barrier itself, so that the producer need not wait for it."""

    def _transfer(self, maps: tma.TensorMaps, step: CopyStep, may_share: bool, loop: Loop | None) -> Transfer:
        """Give a load its slots, and a tensor map if TMA can do it."""
        memory, name = self.memory, step.writes[0]
        region = memory.region(name, self.stages)
        memory.slots[name] = self.slot
        window = memory.source_of(step) if copies.is_plain_copy(step) else None
        varying = memory.kernel.axes[-1], *memory.kernel.scalars
        is_common = may_share and not ir.mentions(resolve(step.stmt, memory.definitions), *varying)
        rows = region.storage.shape[0]
        multicast = is_common and rows % 16 == 0
        if multicast:
            rows //= 2
        box = maps.box(window, step.shape, region.storage, rows, self._is_tf32(step)) if window else None
        if box and loop and not multicast and ShortRows.suits(memory, box, rows, loop):
            self.short[name] = ShortRows(memory, maps, box, region, self.stages)
        return Transfer(step, box, multicast and box is not None)

    def holds(self, tiles: Collection[str]) -> bool:
        """Whether any of these tiles is in the ring."""
        return any(step.writes[0] in tiles for step in self.loads)

    def _is_tf32(self, step: CopyStep) -> bool:
        """Whether a load must round. wgmma would drop a float32's last 13 bits, which biases the sums."""
        tile = self.memory.kernel.tiles[step.writes[0]]
        return tile.dtype == "float32" and tile.role in OPERANDS

    def _barrier(self, index: Expr) -> Expr:
        start = self.memory.reserve(self, 16 * self.stages, 8) // 8
        return tirx.address_of(self.memory.shared("uint64")[start + index])

    def full(self, slot: Expr) -> Expr:
        return self._barrier(slot)

    def empty(self, slot: Expr) -> Expr:
        return self._barrier(self.stages + slot)

    def initialise(self) -> Code:
        writers = PRODUCERS if self.needs_threads else 1
        readers = self.memory.arrangement.threads // 32 * (2 if self.multicast else 1)

        def both(slot: Expr) -> Code:
            counts = (self.full(slot), writers), (self.empty(slot), readers)
            return [ptx("mbarrier.init.shared.b64", barrier, ir.u32(count)) for barrier, count in counts]

        return ir.unrolled(self.stages, both)

    def _next(self, slot: Expr) -> Code:
        return ir.assign(slot, tirx.Select(slot == self.stages - 1, 0, slot + 1))

    def advance(self) -> Code:
        return self._next(self.slot), ir.assign(self.phase, self.phase ^ ir.i32(self.slot == 0))

    @property
    def state(self) -> Expr:
        """The next slot and its phase, in one word."""
        return self.slot * 2 + self.phase

    def resume(self, state: Expr) -> Code:
        """Go on from the `state` that other consumers have reached. They release the slots before it."""
        return [
            ir.assign(self.slot, state >> 1),
            ir.assign(self.freed, state >> 1),
            ir.assign(self.phase, state & 1),
        ]

    def _wait_until_free(self) -> Code:
        # Waiting for the phase before the first returns at once, so every slot starts free.
        return ir.builder.cuda.mbarrier_wait(self.empty(self.slot), self.phase ^ 1)

    def drain(self) -> Code:
        """Wait until all slots are free. With multicast, a block must outlive the other's arrivals here."""
        return ir.rolled(self.stages, lambda _: [self._wait_until_free(), self.advance()])

    def produce(self, rank: Expr, alone: bool) -> Code:
        """The producer's part: wait for a free slot, and load it. With `alone`, one thread runs this."""

        def by_one(code: Code) -> Code:
            return code if alone else by_one_producer(self.memory, code)

        free = self._wait_until_free()
        if not self.needs_threads:
            # A lone slot is free only when the block's last tile is nearly done. Its data can be on the way.
            early = self._prefetch() if self.stages == 1 and self.memory.kernel.options.blocks else None
            return by_one([early, free, self._start_tma(rank, "arrive.expect_tx")]), self.advance()
        look_ups = [ir.when(needed, copy.look_up()) for needed, copy in self.copies]
        # A copy that only stands in for TMA at an edge is kept small.
        started = [
            ir.when(needed, copy.into(self.slot, 2 if needed is True else 1)) for needed, copy in self.copies
        ]
        full = self.full(self.slot)
        if self.runs_ahead:
            done = [ptx("cp.async.mbarrier.arrive.noinc.shared.b64", full)]
        else:
            done = [copies.commit(), copies.wait(0), tma.fence(), ptx("mbarrier.arrive.shared.b64", full)]
        by_tma = self._start_tma(rank, "expect_tx")
        return look_ups, free, by_one(by_tma) if by_tma else None, started, done, self.advance()

    def _prefetch(self) -> Code:
        """Bring what TMA would load into the L2 cache."""
        code = []
        for step, box, multicast in self.transfers:
            storage = self.memory.region(step.writes[0]).storage
            if box and not multicast:
                code += [box.prefetch(0, j) for j in range(0, storage.shape[1], storage.panel)]
        return code

    def _start_tma(self, rank: Expr, expect: str) -> Code:
        choices, code, nbytes, full = [], [], ir.i32(0), self.full(self.slot)
        for step, box, multicast in self.transfers:
            if short := self.short.get(step.writes[0]):
                choice, size, load = short.load(self.slot, full)
                choices.append(choice)
                code.append(load)
                nbytes += size
            elif box:
                region = self.memory.region(step.writes[0])
                code.append(ir.when(box.clips, self._load_panels(box, region, rank, multicast)))
                nbytes += ir.i32(box.clips) * region.storage.nbytes
        return [choices, ptx(f"mbarrier.{expect}.shared.b64", full, ir.u32(nbytes)), code] if code else None

    def _load_panels(self, box: tma.Box, region: Region, rank: Expr, multicast: bool) -> Code:
        (rows, columns), panel = region.storage.shape, region.storage.panel
        row, full = rank * (rows // 2) if multicast else 0, self.full(self.slot)

        def load(j: Expr) -> Code:
            return box.load(region.memory[region.corner(self.slot, row, j)], row, j, full, multicast)

        if columns * region.storage.itemsize <= _LONGEST_UNROLLED_ROW:
            return [load(j) for j in range(0, columns, panel)]
        return ir.loop(columns // panel, lambda n: load(n * panel), annotations={"pragma_unroll": 1})

    def acquire(self) -> Code:
        wait = ir.builder.cuda.mbarrier_wait(self.full(self.slot), self.phase)
        # wgmma sees what cp.async wrote only after a proxy fence, for which the producer has not stayed.
        return wait, tma.fence() if self.runs_ahead else None

    def release(self) -> Code:
        """Hand back the oldest slot that this warp holds."""
        if self.multicast:
            declare, remote = ir.variable("remote", ir.u32(0))
            local = ir.builder.cuda.cvta_generic_to_shared(self.empty(self.freed))
            find = ptx("mapa.shared::cluster.u32", remote, local, ir.u32(lane() % 2))
            arrive = [
                declare,
                find,
                ptx("mbarrier.arrive.shared::cluster.b64", remote, pred=ir.cast("bool", lane() < 2)),
            ]
        else:
            arrive = [
                ptx("mbarrier.arrive.shared.b64", self.empty(self.freed), pred=ir.cast("bool", lane() == 0))
            ]
        return arrive, self._next(self.freed)
