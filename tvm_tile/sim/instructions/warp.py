"""Instructions that the lanes of a warp execute together: shuffles, votes and reductions."""

import numpy as np

from tvm_tile.sim.decoder import Decoder, Gate, Reader, Run, handles
from tvm_tile.sim.errors import Fault
from tvm_tile.sim.machine import Machine
from tvm_tile.sim.scalar_types import DTYPES, Array
from tvm_tile.sim.syntax import Operand
from tvm_tile.sim.threads import WARP, warp_bits

_ALL_LANES = 0xFFFFFFFF
_REDUCTIONS: dict[str, np.ufunc] = {"add": np.add, "min": np.minimum, "max": np.maximum}
_REDUCTIONS |= {"and": np.bitwise_and, "or": np.bitwise_or, "xor": np.bitwise_xor}


def converge(d: Decoder, width: int) -> None:
    """For `.aligned`: wait until the rest of the warp or warpgroup has come here too, or has exited."""

    def passes(m: Machine) -> Array | None:
        if m.group.is_whole(width):
            return None
        return np.asarray((m.group.mask | ~m.alive).reshape(-1, width).all(axis=1).repeat(width))

    unit = "warp" if width == WARP else "warpgroup"
    d.gate = Gate(passes, lambda m: f"the rest of its {unit} never comes", converges=width)


def whole_units(m: Machine, width: int) -> Array:
    """The warps or warpgroups that run a matrix instruction, which needs all their threads."""
    if not m.group.is_whole(width):
        short = ~m.group.mask.reshape(-1, width).all(axis=1).repeat(width) & m.group.mask
        raise Fault("misuse", f"the instruction needs {width} threads, and some have exited", short.argmax())
    return m.group.units(width)


def member_mask(d: Decoder, operand: Operand) -> Reader:
    """Reads a mask of lanes, and checks that it holds the thread's own."""
    read = d.reader(operand, "b32")

    def members(m: Machine) -> Array:
        mask = read(m)
        if len(mask) > 1 or mask[0] != _ALL_LANES:
            absent = (mask & m.batch.special["%lanemask_eq"] == 0) & m.group.mask
            if absent.any():
                raise Fault("misuse", "the thread is not in its own member mask", absent.argmax())
        return mask

    return members


def _meet(d: Decoder, operand: Operand) -> Reader:
    """Wait for the lanes in a member mask. Returns a reader of the lanes that take part."""
    d.choice("sync")
    members = member_mask(d, operand)

    def passes(m: Machine) -> Array | None:
        if m.group.is_whole(WARP):
            return None
        return np.asarray(members(m) & warp_bits(m.alive & ~m.group.mask).repeat(WARP) == 0)

    def present(m: Machine) -> Array:
        return members(m) if m.group.full else members(m) & warp_bits(m.group.mask).repeat(WARP)

    d.gate = Gate(passes, lambda m: "other lanes in its member mask never come")
    return present


def _everyone(m: Machine, values: Array) -> Array:
    return values if len(values) > 1 else values.repeat(m.batch.size)


def _lane_table(present: Array) -> Array:
    return np.asarray(present[:, None] >> np.arange(WARP, dtype=np.uint32) & 1 == 1)


def _warp_table(m: Machine, values: Array) -> Array:
    """For each thread, the values of all the lanes of its warp."""
    return _everyone(m, values).reshape(-1, WARP).repeat(WARP, axis=0)


@handles("shfl")
def shuffle(d: Decoder) -> Run:
    present, mode, type_ = _meet(d, d.operands[4]), d.choice("up", "down", "bfly", "idx"), d.type()
    value, step, control = d.reader(d.operands[1], type_), *(d.reader(x, "s32") for x in d.operands[2:4])
    writers = [d.writer(x) for x in d.items(d.operands[0])]

    def run(m: Machine) -> None:
        b, c, lane = step(m) & 31, control(m), np.arange(WARP, dtype=np.int32)
        if len(b) > 1 or len(c) > 1:
            b, c = _everyone(m, b).reshape(-1, WARP), _everyone(m, c).reshape(-1, WARP)
        segment = c >> 8 & 31
        limit = lane & segment | c & 31 & ~segment
        source = {"up": lane - b, "down": lane + b, "bfly": lane ^ b, "idx": lane & segment | b & ~segment}[
            mode
        ]
        valid = source >= limit if mode == "up" else source <= limit
        source = np.where(valid, source, lane)
        values = _everyone(m, value(m)).reshape(-1, WARP)
        result = (
            values.take(source, axis=1) if source.ndim == 1 else np.take_along_axis(values, source, axis=1)
        )
        members = present(m)
        if len(members) > 1 or members[0] != _ALL_LANES:
            # A lane that takes no part gives an undefined value.
            takes_part = _everyone(m, members).reshape(-1, WARP) >> source & 1 == 1
            result = np.where(takes_part, result, np.uint32(_ALL_LANES))
        writers[0](m, result.reshape(-1))
        for write in writers[1:]:
            write(m, np.broadcast_to(valid, values.shape).flatten())

    return run


@handles("vote")
def vote(d: Decoder) -> Run:
    present, mode = _meet(d, d.operands[2]), d.choice("all", "any", "uni", "ballot")
    d.type()
    predicate, write = d.reader(d.operands[1], "pred"), d.writer(d.operands[0])

    def run(m: Machine) -> None:
        voters = present(m)
        yes = warp_bits(_everyone(m, predicate(m))).repeat(WARP) & voters
        write(
            m,
            {"ballot": yes, "all": yes == voters, "any": yes != 0, "uni": (yes == voters) | (yes == 0)}[mode],
        )

    return run


@handles("activemask")
def active_mask(d: Decoder) -> Run:
    d.type()
    return d.apply(lambda lanes: lanes, [lambda m: warp_bits(m.group.mask).repeat(WARP)])


@handles("elect")
def elect(d: Decoder) -> Run:
    present = _meet(d, d.operands[1])
    write_leader, write_chosen = (d.writer(x) for x in d.items(d.operands[0]))

    def run(m: Machine) -> None:
        members = present(m)
        leader = np.bitwise_count(~members & members - 1).astype(np.uint32)
        write_leader(m, leader)
        write_chosen(m, leader == m.batch.special["%laneid"])

    return run


@handles("redux", floats=False)
def reduce_lanes(d: Decoder) -> Run:
    present, name, type_ = _meet(d, d.operands[2]), d.choice(*_REDUCTIONS), d.type()
    value, write, dtype = d.reader(d.operands[1], type_), d.writer(d.operands[0]), DTYPES[type_]
    neutral = {"min": np.iinfo(dtype).max, "max": np.iinfo(dtype).min, "and": np.iinfo(dtype).max}.get(
        name, 0
    )

    def run(m: Machine) -> None:
        table = np.where(_lane_table(present(m)), _warp_table(m, value(m)), dtype.type(neutral))
        write(m, _REDUCTIONS[name].reduce(table, axis=1, dtype=dtype))

    return run


@handles("match")
def match(d: Decoder) -> Run:
    present, every = _meet(d, d.operands[2]), d.choice("any", "all") == "all"
    value, writers = d.reader(d.operands[1], d.type()), [d.writer(x) for x in d.items(d.operands[0])]

    def run(m: Machine) -> None:
        members = present(m)
        equal = warp_bits((_warp_table(m, value(m)) == value(m)[:, None]).reshape(-1)) & members
        writers[0](m, equal * (equal == members) if every else equal)
        for write in writers[1:]:
            write(m, equal == members)

    return run
