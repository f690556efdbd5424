"""The `mbarrier` instructions, and `st.async`."""

import numpy as np

from tvm_tile.sim.decoder import Decoder, Gate, Run, handles
from tvm_tile.sim.machine import Machine
from tvm_tile.sim.scalar_types import DTYPES, UNITS, Array
from tvm_tile.sim.syntax import Address, Operand, Symbol

from .spaces import Space


class Target:
    """An instruction's mbarrier operand."""

    def __init__(self, d: Decoder, operand: Operand, space: Space | None = None) -> None:
        if space is None:
            space = Space(d)
            d.option("release", "acquire", "relaxed")
            d.option("cta", "cluster")
            d.choice("b64")
        d.facts.features.add("mbarrier")
        self._space, self._address = space, d.address(operand)

    def locations(self, m: Machine) -> Array:
        return self._space.locations(m, self._address(m), 8, m.group.threads)

    def keys(self, m: Machine, *, checked: bool = True, signals: bool = False) -> Array:
        locations = self.locations(m)
        if checked and m.batch.cluster_size > 1:
            m.shared.note_remote(locations, m.group.threads, signals=signals)
        return m.mbarriers.find(locations, m.group.threads, checked=checked)


@handles("mbarrier.init")
def initialise(d: Decoder) -> Run:
    target, count = Target(d, d.operands[0]), d.picker(d.operands[1], "u32")
    return lambda m: m.mbarriers.initialise(target.locations(m), count(m), m.group.threads)


@handles("mbarrier.inval")
def invalidate(d: Decoder) -> Run:
    target = Target(d, d.operands[0])
    return lambda m: m.mbarriers.invalidate(target.locations(m), m.group.threads)


@handles("mbarrier.expect_tx", "mbarrier.complete_tx")
def count_bytes(d: Decoder) -> Run:
    target, size = Target(d, d.operands[0]), d.picker(d.operands[1], "s32")
    sign = 1 if d.name.endswith("expect_tx") else -1

    def run(m: Machine) -> None:
        keys = target.keys(m)
        m.mbarriers.expect(keys, sign * size(m), m.group.threads)
        m.mbarriers.advance(keys)
        m.events += 1

    return run


@handles("mbarrier.arrive", "mbarrier.arrive_drop")
def arrive(d: Decoder) -> Run:
    expects, drops = d.flag("expect_tx"), d.name.endswith("drop")
    d.flag("noComplete")
    operands = d.operands if not isinstance(d.operands[0], Address) else [Symbol("_"), *d.operands]
    write, target = d.writer(operands[0]), Target(d, operands[1])
    amount = d.picker(operands[2], "s32") if len(operands) > 2 else None

    def run(m: Machine) -> None:
        threads, keys = m.group.threads, target.keys(m, signals=True)
        write(m, m.spread(m.mbarriers.phase[keys]))
        if amount and expects:
            m.mbarriers.expect(keys, amount(m), threads)
        m.clocks.release(threads, m.mbarriers.gathered, keys)
        m.mbarriers.arrive(keys, amount(m) if amount and not expects else 1, threads, drop=drops)
        m.mbarriers.advance(keys)
        m.events += 1

    return run


@handles("mbarrier.try_wait", "mbarrier.test_wait")
def wait(d: Decoder) -> Run:
    """Threads are held while others can run, so that a loop around this does not spin."""
    by_parity, target = d.flag("parity"), Target(d, d.operands[1])
    awaited, write = d.picker(d.operands[2], "s32" if by_parity else "s64"), d.writer(d.operands[0])

    def is_over(m: Machine, keys: Array) -> Array:
        phase = m.mbarriers.phase[keys]
        return np.asarray((phase ^ awaited(m)) & 1 == 1 if by_parity else phase > awaited(m))

    def run(m: Machine) -> None:
        locations = target.locations(m)
        keys = m.mbarriers.find(locations, m.group.threads, checked=False)
        # As a read, the wait races with whatever invalidates or overwrites the barrier too early.
        m.shared.load(locations, 8, m.group.threads, data=False)
        over = is_over(m, keys)
        if over.any():
            if by_parity:
                m.mbarriers.pass_parity_wait(keys[over], m.group.threads[over])
            m.mbarriers.observe(keys[over], m.group.threads[over])
        write(m, over[:1] if over.all() else m.spread(over))

    d.gate = Gate(
        lambda m: m.spread(is_over(m, target.keys(m, checked=False))),
        lambda m: m.mbarriers.describe(target.keys(m, checked=False)[0]),
        times_out=True,
        news=lambda m: m.mbarriers.completions,
    )
    return run


@handles("st.async")
def store_and_count(d: Decoder) -> Run:
    """A store, usually into another block, that completes on an mbarrier as a bulk copy does."""
    d.choice("mbarrier::complete_tx::bytes")
    d.ignore("weak", "v2", "v4")
    type_, space = d.type(), Space(d)
    address, target = d.address(d.operands[0]), Target(d, d.operands[2], space)
    sources = [d.picker(x, type_) for x in d.items(d.operands[1])]
    size = len(sources) * DTYPES[type_].itemsize

    def run(m: Machine) -> None:
        threads, keys = m.group.threads, m.mbarriers.find(target.locations(m), m.group.threads)
        locations, agents = space.locations(m, address(m), size, threads), m.mbarriers.agents(keys)
        values = np.stack([source(m) for source in sources], axis=1).reshape(-1).view(UNITS[size])
        m.shared.store(locations, values, threads, agents)
        m.shared.note_visit(locations, agents)
        m.mbarriers.note_issue(keys, threads)
        m.mbarriers.expect(keys, -size, threads)
        m.mbarriers.advance(keys)
        m.events += 1

    return run
