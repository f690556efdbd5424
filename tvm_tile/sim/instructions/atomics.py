"""`atom` and `red`."""

from collections.abc import Callable
from typing import Any

import numpy as np

from tvm_tile.sim.decoder import Decoder, Run, handles
from tvm_tile.sim.errors import Fault
from tvm_tile.sim.machine import Machine
from tvm_tile.sim.memory.global_races import Actor
from tvm_tile.sim.scalar_types import DTYPES, FLOATS, PAIRS, UNITS, Array, flush, select

from .load_store import SCOPES
from .spaces import Space, let_others_run

OPERATIONS: dict[str, Callable[..., Array]] = {
    "add": np.add,
    "min": np.fmin,
    "max": np.fmax,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
    "inc": lambda old, limit: np.where(old >= limit, 0, old + 1),
    "dec": lambda old, limit: np.where((old == 0) | (old > limit), limit, old - 1),
    "exch": lambda old, new: new,
    "cas": lambda old, expected, new: select(old == expected, new, old),
}


class Update:
    """One atomic operation by many threads. Those with one address take turns, in the order given."""

    def __init__(self, operation: Callable[..., Array], dtype: np.dtype[Any], operands: list[Array]) -> None:
        self._operation = operation
        self._dtype = dtype
        self._operands = operands  # as units of the access's size
        self.old = np.empty_like(operands[0])
        self.changed = False

    def __call__(self, memory: Array, indices: Array, positions: Array) -> None:
        order = np.argsort(indices, kind="stable")
        ranked = indices[order]
        turns = np.arange(len(order)) - np.searchsorted(ranked, ranked)
        order = order[np.argsort(turns, kind="stable")]
        for turn in np.split(order, np.bincount(turns).cumsum()[:-1]):
            old = self.old[positions[turn]] = memory[indices[turn]]
            operands = [operand[positions[turn]].view(self._dtype) for operand in self._operands]
            new = self._operation(old.view(self._dtype), *operands).view(memory.dtype)
            memory[indices[turn]] = new
            self.changed = self.changed or new.tobytes() != old.tobytes()


def _flushing_add(old: Array, value: Array) -> Array:
    return flush(flush(old) + flush(value))


def in_global_memory(name: str, type_: str) -> Callable[..., Array]:
    """An operation as the L2 cache does it, for a thread or for TMA."""
    return _flushing_add if (name, type_) == ("add", "f32") else OPERATIONS[name]


@handles("atom", "red")
def atomic(d: Decoder) -> Run:
    d.ignore("L2::", "noftz")
    d.option("relaxed", "acquire", "release", "acq_rel")
    d.option(*SCOPES)
    d.option("v2", "v4", "v8")
    name, type_, space = d.choice(*OPERATIONS), d.type(), Space(d)
    results = [d.writer(x) for x in d.items(d.operands[0])] if d.name == "atom" else []
    target, *values = d.operands[bool(results) :]
    address = d.address(target)
    sources = [[d.picker(x, type_) for x in d.items(value)] for value in values[: 2 if name == "cas" else 1]]
    size = DTYPES[type_].itemsize * len(sources[0])
    dtype = FLOATS[PAIRS[type_]] if type_ in PAIRS else DTYPES[type_]
    in_global = in_global_memory(name, type_)
    if results and space.name in ("global", "generic"):
        let_others_run(d)

    def run(m: Machine) -> None:
        operands = [np.stack([x(m) for x in source], 1).reshape(-1).view(UNITS[size]) for source in sources]
        old = np.empty_like(operands[0])
        for where, part, addresses in space.split(address(m)):
            threads = m.group.threads[part]
            update = Update(
                in_global if where == "global" else OPERATIONS[name], dtype, [x[part] for x in operands]
            )
            if where == "local":
                raise Fault("misuse", "an atomic on local memory", threads[0])
            if where == "global":
                m.global_memory.update(addresses, size, threads, Actor(m.clocks.thread.agent.take), update)
                # Compilers write `atom` even where its result is dropped, and then it tells a thread nothing.
                if not d.facts.read.isdisjoint(d.writes):
                    m.global_memory.races.note_observation(threads)
            else:
                m.shared.update(
                    space.locate(m, where, addresses, size, threads, threads), size, threads, update
                )
            old[part] = update.old
            m.events += update.changed
        if results:
            columns = m.spread(old.view(DTYPES[type_]).reshape(-1, len(results)).T)
            for write, column in zip(results, columns, strict=True):
                write(m, column)

    return run
