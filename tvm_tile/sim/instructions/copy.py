"""`cp.async`, and the commit groups of all asynchronous work.

A copy moves its data when it is issued. It is stamped with the thread's copying agent, whose work
nobody knows of until a wait, so touching the data early is an error whatever the timing.
"""

import numpy as np

from tvm_tile.sim.decoder import Decoder, Run, handles
from tvm_tile.sim.errors import Fault
from tvm_tile.sim.machine import Machine
from tvm_tile.sim.memory.global_races import Actor
from tvm_tile.sim.syntax import Register

from .mbarrier import Target


@handles("cp.async.ca", "cp.async.cg")
def copy(d: Decoder) -> Run:
    operands = d.operands[:-1] if "L2::cache_hint" in d.modifiers else d.operands
    d.ignore("L2::")
    d.choice("shared", "shared::cta")
    d.choice("global")
    d.facts.features.add("cp.async")
    d.timed = True
    target, source, size = d.address(operands[0]), d.address(operands[1]), d.integer(operands[2])
    if size not in ((4, 8, 16) if d.name.endswith("ca") else (16,)):
        raise d.unknown(f"a copy of {size} bytes")
    skips = len(operands) > 3 and isinstance(operands[3], Register) and operands[3].size == 0
    limit = d.picker(operands[3], "pred" if skips else "u32") if len(operands) > 3 else None

    def run(m: Machine) -> None:
        threads = m.group.threads
        lengths = None
        if limit is not None:
            lengths = np.where(limit(m), 0, size) if skips else limit(m)
        if lengths is not None and lengths.max() > size:
            detail = f"a source size of {lengths.max()} in a copy of {size} bytes"
            raise Fault("misuse", detail, threads[lengths.argmax()])
        actor = Actor(m.clocks.tracks["cp.async"].agent.take)
        values = m.global_memory.load(source(m), size, threads, actor, lengths)
        locations = m.shared.locate(target(m), size, threads)
        m.count_bank_conflicts(locations, size, threads, d.instruction)
        # No proxy fence is asked for after this: Triton feeds wgmma from cp.async without one.
        m.shared.store(locations, values, threads, actor.agents(threads))

    return run


def _queue(d: Decoder) -> str:
    name = "bulk" if "bulk" in d.name else "cp.async"
    d.facts.features.add(name)
    d.timed = True
    return name


@handles("cp.async.commit_group", "cp.async.bulk.commit_group")
def commit(d: Decoder) -> Run:
    name = _queue(d)
    return lambda m: m.clocks.queues[name].commit(m.group.threads, m.clocks.now)


@handles("cp.async.wait_group", "cp.async.bulk.wait_group")
def wait(d: Decoder) -> Run:
    name, pending = _queue(d), d.integer(d.operands[0])
    d.flag("read")
    return lambda m: m.clocks.queues[name].wait(m.group.threads, pending)


@handles("cp.async.wait_all")
def wait_all(d: Decoder) -> Run:
    name = _queue(d)

    def run(m: Machine) -> None:
        m.clocks.queues[name].commit(m.group.threads, m.clocks.now)
        m.clocks.queues[name].wait(m.group.threads, 0)

    return run


@handles("cp.async.mbarrier.arrive")
def arrive_when_done(d: Decoder) -> Run:
    name, counts, target = _queue(d), d.flag("noinc"), Target(d, d.operands[0])

    def run(m: Machine) -> None:
        threads, keys = m.group.threads, target.keys(m)
        m.mbarriers.gathered[keys, m.clocks.tracks[name].agent[threads]] = m.clocks.now
        m.mbarriers.note_progress(keys, threads)
        if counts:
            m.mbarriers.arrive(keys, 1, threads)
            m.mbarriers.advance(keys)
            m.events += 1

    return run
