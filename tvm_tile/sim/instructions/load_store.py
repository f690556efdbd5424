"""`ld` and `st`."""

import numpy as np

from tvm_tile.sim.decoder import Decoder, Run, handles
from tvm_tile.sim.machine import Machine
from tvm_tile.sim.scalar_types import DTYPES, UNITS
from tvm_tile.sim.syntax import Address, Symbol

from .spaces import Space, let_others_run

SCOPES = ("cta", "cluster", "gpu", "sys")
_CACHE_OPERATORS = ("ca", "cg", "cs", "lu", "cv", "wb", "wt")


def _width(d: Decoder, count: int) -> tuple[str, int]:
    """The element type and the size of the whole access."""
    d.ignore("L1::", "L2::")
    d.option(*_CACHE_OPERATORS)
    d.option(*SCOPES)
    if count > 1:
        d.choice(f"v{count}")
    type_ = d.type()
    size = count * DTYPES[type_].itemsize
    if size not in UNITS:
        raise d.unknown(f"an access of {size} bytes")
    return type_, size


@handles("ld", "ldu")
def load(d: Decoder) -> Run:
    writers = [d.writer(x) for x in d.items(d.operands[0])]
    atomic = d.option("weak", "volatile", "relaxed", "acquire") not in (None, "weak")
    d.flag("nc")
    type_, size = _width(d, len(writers))
    dtype, source = DTYPES[type_], d.operands[1]
    if "param" in d.modifiers and isinstance(source, Address) and isinstance(source.base, Symbol):
        d.flag("param")
        name, offset = source.base.name, source.offset
        if name not in d.facts.symbols:
            raise d.unknown(f"no parameter is named {name}")

        def load_parameter(m: Machine) -> None:
            data = m.global_memory.peek(m.setup.symbols[name] + offset, size, m.group.threads[0])
            for write, value in zip(writers, np.frombuffer(data, dtype).reshape(-1, 1), strict=True):
                write(m, value)

        return load_parameter
    space, address = Space(d, atomic=atomic), d.address(source)
    if atomic and space.name in ("global", "generic"):
        let_others_run(d)

    def run(m: Machine) -> None:
        values = space.load(m, address(m), size, m.group.threads).view(dtype).reshape(-1, len(writers))
        for write, value in zip(writers, m.spread(values.T), strict=True):
            write(m, value)

    return run


@handles("st")
def store(d: Decoder) -> Run:
    items = d.items(d.operands[1])
    atomic = d.option("weak", "volatile", "relaxed", "release") not in (None, "weak")
    type_, size = _width(d, len(items))
    space, address = Space(d, atomic=atomic), d.address(d.operands[0])
    sources = [d.picker(x, type_) for x in items]

    def run(m: Machine) -> None:
        parts = [source(m) for source in sources]
        values = parts[0] if len(parts) == 1 else np.stack(parts, axis=1).reshape(-1)
        space.store(m, address(m), values.view(UNITS[size]), m.group.threads)

    return run


@handles("prefetch", "prefetchu", "cp.async.bulk.prefetch", "applypriority", "pmevent")
def hint(d: Decoder) -> Run:
    """There are no caches, so these change nothing."""
    d.modifiers.clear()
    return lambda m: None


@handles("griddepcontrol")
def grid_dependency(d: Decoder) -> Run:
    """Launches run one after another, so a wait only allows what would be too early on a GPU."""
    waits = d.choice("wait", "launch_dependents") == "wait"

    def run(m: Machine) -> None:
        memory = m.global_memory
        if waits and memory.early is not None:
            early = memory.early & ~m.group.mask
            memory.early = early if early.any() else None

    return run


@handles("createpolicy")
def cache_policy(d: Decoder) -> Run:
    d.modifiers.clear()
    return d.apply(lambda: np.zeros(1, np.uint64), [])
