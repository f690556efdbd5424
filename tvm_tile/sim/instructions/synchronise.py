"""Barriers, fences and `setmaxnreg`."""

import numpy as np

from tvm_tile.sim.barriers import BARRIERS, Barrier
from tvm_tile.sim.decoder import Decoder, Gate, Run, handles
from tvm_tile.sim.errors import Fault
from tvm_tile.sim.machine import Machine
from tvm_tile.sim.scalar_types import Array
from tvm_tile.sim.threads import WARP, WARPGROUP

from .load_store import SCOPES
from .spaces import let_others_run
from .warp import converge, member_mask, whole_units


@handles("bar", "barrier")
def block_barrier(d: Decoder) -> Run:
    d.flag("cta")
    d.timed = True
    kind = d.choice("sync", "arrive", "red")
    if d.flag("aligned") or d.name == "bar":
        converge(d, WARP)
    operands = d.operands[1:-1] if kind == "red" else d.operands
    number = d.reader(operands[0], "u32")
    count = d.picker(operands[1], "u32") if len(operands) > 1 else None
    vote = d.picker(d.operands[-1], "pred") if kind == "red" else None

    def barriers(m: Machine) -> list[tuple[Barrier, Array | slice]]:
        """Each barrier that the running threads name, with their positions."""
        numbers = number(m) if len(number(m)) == 1 else m.group.pick(number(m))
        low, high = int(numbers.min()), int(numbers.max())
        if high >= BARRIERS:
            raise Fault(
                "misuse", f"barrier {high}; a block has {BARRIERS}", m.group.threads[numbers.argmax()]
            )
        if low == high:
            return [(m.barrier(low), slice(None))]
        return [(m.barrier(n), np.flatnonzero(numbers == n)) for n in np.unique(numbers).tolist()]

    def arrive(m: Machine) -> None:
        expected = count(m) if count else None
        if expected is not None and (expected % WARP).any():
            raise Fault("misuse", f"a barrier's thread count must be a multiple of {WARP}")
        for barrier, part in barriers(m):
            barrier.arrive(
                m.group.threads[part],
                0 if expected is None else expected[part],
                listens=kind != "arrive",
                votes=vote(m)[part] if vote else None,
            )
            barrier.complete(m.alive)
        m.events += 1

    def passes(m: Machine) -> Array:
        return np.asarray(np.logical_and.reduce([barrier.is_open() for barrier, _ in barriers(m)]))

    leave: Run = lambda m: None  # noqa: E731
    if kind == "red":
        reduction, write = d.choice("popc", "and", "or"), d.writer(d.operands[0])
        d.type()

        def leave(m: Machine) -> None:
            yes, voters = np.zeros((2, m.batch.size), np.uint32)
            for barrier, part in barriers(m):
                threads = m.group.threads[part]
                yes[threads], voters[threads] = barrier.yes[threads], barrier.voters[threads]
            write(m, {"popc": yes, "and": yes == voters, "or": yes > 0}[reduction])

    if kind != "arrive":
        d.then = Gate(passes, lambda m: "too few threads arrive at the barrier"), leave
    return arrive


@handles("bar.warp.sync")
def warp_barrier(d: Decoder) -> Run:
    members, d.timed = member_mask(d, d.operands[0]), True

    def arrive(m: Machine) -> None:
        m.warp_barrier.arrive(m.group.threads, m.group.pick(members(m)))
        m.warp_barrier.complete(m.alive)
        m.events += 1

    gate = Gate(lambda m: ~m.warp_barrier.waiting, lambda m: "other lanes in its member mask never come")
    d.then = gate, lambda m: None
    return arrive


@handles("barrier.cluster.arrive")
def cluster_arrive(d: Decoder) -> Run:
    relaxed = d.option("release", "relaxed") == "relaxed"
    d.timed = True
    if d.flag("aligned"):
        converge(d, WARP)

    def run(m: Machine) -> None:
        m.barrier("cluster").arrive(m.group.threads, 0, listens=False, relaxed=relaxed)
        m.barrier("cluster").complete(m.alive)
        m.events += 1

    return run


@handles("barrier.cluster.wait")
def cluster_wait(d: Decoder) -> Run:
    d.ignore("acquire", "aligned")
    d.gate = Gate(lambda m: m.barrier("cluster").is_open(), lambda m: "part of the cluster never arrives")
    return lambda m: m.barrier("cluster").pass_through(m.group.threads)


@handles("fence.proxy.async")
def proxy_fence(d: Decoder) -> Run:
    d.timed = True
    if d.option("global", "shared::cta", "shared::cluster") == "global":
        return lambda m: None
    return lambda m: m.clocks.fence_proxy(m.group.threads)


@handles("fence", "membar")
def memory_fence(d: Decoder) -> Run:
    """Accesses take effect at once, and only barriers order those to shared memory."""
    releases = d.option("sc", "acq_rel", "acquire", "release") != "acquire"
    d.ignore("mbarrier_init", "sync_restrict", "proxy", "tensormap::generic")
    spans_cluster, d.timed = d.choice(*SCOPES, "gl") != "cta", True

    def run(m: Machine) -> None:
        if releases and spans_cluster:
            m.barrier("cluster").fence(m.group.threads)

    return run


@handles("nanosleep")
def sleep(d: Decoder) -> Run:
    d.type()
    let_others_run(d)
    return lambda m: None


@handles("setmaxnreg")
def set_register_count(d: Decoder) -> Run:
    """A block's registers are a pool: `.dec` gives some back, and `.inc` waits until enough are free."""
    grows, count = d.choice("inc", "dec") == "inc", d.integer(d.operands[0])
    d.ignore("sync", "aligned", "u32")
    d.facts.features.add("setmaxnreg")
    converge(d, WARPGROUP)

    def free(m: Machine) -> Array:
        owned = m.register_budget.reshape(m.batch.blocks, -1)
        return np.asarray(
            m.setup.thread_registers * m.batch.exists[: m.batch.threads].sum() - owned.sum(axis=1)
        )

    def passes(m: Machine) -> Array:
        wanted = (
            ((count - m.register_budget) * m.group.mask).reshape(m.batch.blocks, -1, WARPGROUP).sum(axis=2)
        )
        return np.asarray((wanted.cumsum(axis=1) <= free(m)[:, None]).reshape(-1).repeat(WARPGROUP))

    def check(m: Machine) -> None:
        whole_units(m, WARPGROUP)
        if count % 8 or not 24 <= count <= 256:
            raise Fault("misuse", "the register count must be a multiple of 8 from 24 to 256")

    def change(m: Machine) -> None:
        m.register_budget[m.group.threads] = count
        m.events += 1

    reason = f"the block's pool never has enough registers to give each thread {count}"
    d.then = Gate(passes if grows else lambda m: None, lambda m: reason), change
    return check
