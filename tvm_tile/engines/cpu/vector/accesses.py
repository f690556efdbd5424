"""Vector loads and stores on arrays: contiguous where that is known or found, and else lane by lane."""

from collections.abc import Callable
from typing import TYPE_CHECKING

from tvm import tirx

from tvm_tile import ir
from tvm_tile.engines.cpu.llvm import prefetch
from tvm_tile.engines.cpu.tile_layout import CACHE_LINE, slope
from tvm_tile.ir import Buffer, Code, Expr
from tvm_tile.tile.reduce_range import strides_of

from . import runs
from .operators import constant_like, convert, lane, matched, reduce_lanes, select
from .vectors import broadcast, element_type, lanes_of, ramp

if TYPE_CHECKING:
    from .vectorizer import Vectorizer


def _sum(indices: list[Expr], strides: list[Expr]) -> Expr:
    total = ir.i64(0)
    for index, stride in zip(indices, strides, strict=True):
        index, stride, total = matched(convert("int64", index), stride, total)
        total = total + index * stride
    return total


def offset(lanes: "Vectorizer", element: Expr) -> Expr:
    """How far the first lane's element lies from its array's start."""
    return _sum([lanes.first(index) for index in element.indices], strides_of(element.source))


def step(element: Expr, var: Expr) -> Expr | None:
    """How far an element moves in memory with each step of `var`, if that is always the same."""
    slopes = [slope(index, var) for index in element.indices]
    return None if None in slopes else _sum([ir.i64(each) for each in slopes], strides_of(element.source))


def _access(
    lanes: "Vectorizer",
    element: Expr,
    contiguous: Callable[[Expr], Code],
    scattered: Callable[[Expr], Code],
    repeated: Callable[[Expr], Code] | None = None,
) -> Code:
    """Pick a way by how the lanes lie. Each takes the first lane's offset, but `scattered` takes them all."""
    strides = strides_of(element.source)
    if lanes.var is not None and (distance := step(element, lanes.var)) is not None:
        start = lanes.let(offset(lanes, element))
        apart = scattered(tirx.Ramp(start, distance, lanes.count))
        return ir.when(ir.simplify(tirx.EQ(distance, ir.i64(1))), contiguous(start), apart)
    indices = [lanes.value(index) for index in element.indices]
    code = scattered(broadcast(_sum(indices, strides), lanes.count))
    moving = [n for n, index in enumerate(indices) if lanes_of(index) > 1]
    if len(moving) == 1:  # An index that is clamped or divided is mostly a run, or one number.
        index, start = indices[moving[0]], lanes.let(_sum([lane(each, 0) for each in indices], strides))
        if repeated:
            is_same = reduce_lanes("and", tirx.EQ(index, broadcast(lane(index, 0), lanes.count)))
            code = ir.when(is_same, repeated(start), code)
        is_run = reduce_lanes("and", tirx.EQ(index, ramp(lane(index, 0), lanes.count)))
        code = ir.when(tirx.all(is_run, strides[moving[0]] == 1), contiguous(start), code)
    return code


def _look_ahead(lanes: "Vectorizer", element: Expr, start: Expr) -> Code:
    """The hardware follows a run of memory, but not the jump to the next line of a window."""
    if lanes.ahead is None or not ir.mentions(element, lanes.ahead[0]):
        return None
    distance = step(element, lanes.ahead[0])
    if distance is None:
        return None
    return prefetch_lanes(lanes, element, start + distance * lanes.ahead[1])


def prefetch_lanes(lanes: "Vectorizer", element: Expr, start: Expr) -> Code:
    """Prefetch a run of `element`'s array, as long as the vector, from the offset `start` on."""
    flat = lanes.memory.array(element.source)
    per_line = CACHE_LINE // ir.itemsize(ir.dtype_of(flat))
    return [prefetch(flat[start + n]) for n in range(0, lanes.count, per_line)]


def _pattern(lanes: "Vectorizer", element: Expr) -> list[int] | None:
    """How far each lane's element lies from the first's, if that is fixed and near, as for `j // 2`."""
    moving = [
        pair
        for pair in zip(element.indices, strides_of(element.source), strict=True)
        if lanes.varies(pair[0])
    ]
    index, stride = moving[0]
    if len(moving) > 1 or slope(index, lanes.var) == 1 or ir.array_reads(index):
        return None
    first = ir.Var("vector", "int32") * lanes.count
    pattern = []
    for n in range(lanes.count):
        here, start = (ir.substitute(index, {lanes.var: at}) for at in (first + n, first))
        steps = ir.constant(here - start)
        distance = steps and ir.constant(stride * steps)
        if distance is None or not 0 <= distance < 2 * lanes.count:
            return None
        pattern.append(distance)
    return pattern


def is_one_run(lanes: "Vectorizer", element: Expr) -> bool:
    """Whether a value is an array's element whose lanes are known to lie evenly and close together."""
    is_read = isinstance(element, ir.Load) and element.source.scope() == "global"
    if not is_read or lanes.var is None or ir.array_reads(list(element.indices)):
        return False
    distance = step(element, lanes.var)
    return distance is not None and 1 <= (ir.constant(distance) or 0) <= runs.WIDEST


def load_run(lanes: "Vectorizer", element: Expr, mask: Expr, may_read: Expr | None = None) -> Expr:
    """`load` for an element that `is_one_run`, under a mask that is empty unless `may_read` holds."""
    flat, start = lanes.memory.array(element.source), offset(lanes, element)
    # A load from a page that is not mapped takes hundreds of cycles, even with an empty mask.
    start = lanes.let(start if may_read is None else tirx.Select(may_read, start, ir.i64(0)))
    return runs.spaced(flat, start, ir.constant(step(element, lanes.var)) or 0, mask, lanes.count)


def _clamped_run(lanes: "Vectorizer", element: Expr) -> Expr | None:
    """An element whose index has `min(j, last)`, as a bias's has: a masked run, and then the last element."""
    clamps = [each for each in ir.collect(list(element.indices), tirx.Min) if lanes.varies(each)]
    if len(clamps) != 1:
        return None

    def replaced(value: Expr) -> Expr:
        return ir.rewrite(element, tirx.Min, lambda each: value if lanes.varies(each) else each)

    run, last = replaced(clamps[0].a), replaced(clamps[0].b)
    if not is_one_run(lanes, run) or lanes.varies(last) or slope(clamps[0].a, lanes.var) != 1:
        return None
    is_inside = lanes.vector(tirx.LE(clamps[0].a, clamps[0].b))
    # The last lane's element is the array's last one if any lane needs that, and is always safe to read.
    final = replaced(tirx.min(clamps[0].a + (lanes.count - 1), clamps[0].b))
    repeated = lanes.memory.array(element.source)[offset(lanes, final)]
    return select(is_inside, load_run(lanes, run, is_inside), repeated)


def load(lanes: "Vectorizer", element: Expr) -> Expr:
    """The stored form of an array's element in each lane. Lanes outside the mask get any value."""
    flat, mask, count = lanes.memory.array(element.source), lanes.mask, lanes.count
    if not lanes.varies(element):
        return flat[offset(lanes, element)]
    if mask is None and lanes.var is not None and (pattern := _pattern(lanes, element)):
        near = lanes.let(flat[ramp(lanes.let(offset(lanes, element)), max(pattern) + 1)])
        copies = -(-count // lanes_of(near))  # TVM lets a shuffle give no more lanes than it takes.
        return tirx.Shuffle([near] * copies, pattern) if any(pattern) else broadcast(near, count)
    if lanes.var is not None:
        active = broadcast(tirx.const(True), count) if mask is None else mask
        if is_one_run(lanes, element) and ir.constant(step(element, lanes.var)) != 1:
            return load_run(lanes, element, active)
        if mask is None and (clamped := _clamped_run(lanes, element)) is not None:
            return clamped
        if (pieced := runs.in_runs(lanes, element, active)) is not None:
            return pieced
    result = lanes.cell(ir.dtype_of(flat), count)

    def contiguous(start: Expr) -> Code:
        index = ramp(start, count)
        vector = flat[index] if mask is None else tirx.op.masked_load(result.ty, flat, index, mask)
        return ir.assign(result, vector), _look_ahead(lanes, element, start)

    def gather(offsets: Expr) -> Code:
        inner = lanes.branch()
        if mask is not None:  # The other lanes read where one of these does.
            offsets = inner.let(offsets)
            safe = reduce_lanes("smax", select(mask, offsets, constant_like(offsets, -(2**62))))
            offsets = select(mask, offsets, safe)
        return inner.code, ir.assign(result, flat[offsets])

    lanes.code.append(
        _access(
            lanes, element, contiguous, gather, lambda start: ir.assign(result, broadcast(flat[start], count))
        )
    )
    return result


def store(lanes: "Vectorizer", element: Expr, stored: Expr) -> Code:
    flat, mask, count = lanes.memory.array(element.source), lanes.mask, lanes.count
    if count == 1:
        return ir.assign(flat[offset(lanes, element)], stored)

    def contiguous(start: Expr) -> Code:
        if mask is None:
            return ir.assign(flat[ramp(start, count)], stored), _look_ahead(lanes, element, start)
        return tirx.op.masked_store(flat, stored, ramp(start, count), mask)

    def scatter(offsets: Expr) -> Code:
        if mask is None:
            return tirx.BufferStore(flat, stored, [offsets])
        return _lane_by_lane(lanes, offsets, stored, lambda at, value: ir.assign(flat[at], value))

    distance = ir.constant(step(element, lanes.var)) if is_one_run(lanes, element) else None
    if distance is not None and distance > 1:
        active = broadcast(tirx.const(True), count) if mask is None else mask
        return runs.store_spaced(flat, lanes.let(offset(lanes, element)), distance, active, stored)
    return _access(lanes, element, contiguous, scatter)


def each_lane(lanes: "Vectorizer", element: Expr, stored: Expr, write: Callable[[Expr, Expr], Code]) -> Code:
    """`write(offset, value)` for the element of each lane in the mask, in turn."""
    if lanes.count == 1:
        return write(lanes.let(offset(lanes, element)), stored)
    offsets = _sum([lanes.value(index) for index in element.indices], strides_of(element.source))
    return _lane_by_lane(lanes, broadcast(offsets, lanes.count), stored, write)


def _lane_by_lane(
    lanes: "Vectorizer", offsets: Expr, stored: Expr, write: Callable[[Expr, Expr], Code]
) -> Code:
    inner = lanes.branch()
    addresses, values = _spilled(inner, offsets), _spilled(inner, stored)
    kept = None if lanes.mask is None else _spilled(inner, convert("int8", lanes.mask))
    return inner.code, ir.loop(
        lanes.count, lambda n: ir.when(kept is None or kept[n] != 0, write(addresses[n], values[n]))
    )


def _spilled(lanes: "Vectorizer", vector: Expr) -> Buffer:
    buffer = ir.buffer("lanes", (lanes.count,), element_type(vector))
    lanes.code += [tirx.AllocBuffer(buffer), ir.assign(buffer[ramp(0, lanes.count)], vector)]
    return buffer
