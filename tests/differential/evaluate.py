"""What a program means, by the manual. This imports nothing of the compiler's."""

from functools import reduce

import numpy as np

from . import bounds
from .bounds import Bounds, apply, cast, exactly, where
from .programs import FLOATS, Node, Window


class Undecided(Exception):
    """A branch hangs on a value that the manual leaves open."""


def evaluate(program):
    """The bounds of each output."""
    arrays = {name: exactly(each).each(np.copy) for name, each in program.arrays.items()}
    with np.errstate(all="ignore"):
        for block in np.ndindex(program.grid):
            names = {f"b{n}": exactly(np.int32(each)) for n, each in enumerate(block)}
            Block(program, arrays, names).run(program.body)
    return {name: arrays[name] for name in program.outputs}


def constant(value, dtype):
    is_short = dtype in FLOATS and dtype != "float64"
    return exactly(np.array(np.float32(value) if is_short else value).astype(dtype))


class Block:
    def __init__(self, program, arrays, names):
        self.program, self.arrays, self.names = program, arrays, names
        self.tiles, self.roles = {}, {}

    def value(self, node, shape=()):
        op, dtype, args = node
        if op == "number":
            return constant(args[0], dtype)
        if op == "name":
            is_coordinate = args[0] in ("i", "j")
            return (
                exactly(np.indices(shape, "int32")["ij".index(args[0])])
                if is_coordinate
                else self.names[args[0]]
            )
        if op == "tile":
            tile = self.tiles[args[0]]
            return tile.each(lambda x: x[:, None]) if tile.low.ndim < len(shape) else tile
        if op == "view":
            name, spans, is_transposed = args
            return self.tiles[name].each(lambda x: x[spans].T if is_transposed else x[spans])
        if op in ("array", "staged"):
            indices = tuple(self.value(each, shape).low for each in args[1:])
            return (self.arrays | self.tiles)[args[0]].each(lambda x: np.asarray(x[indices]))
        values = [self.value(each, shape) for each in args]
        if op == "cast":
            return cast(dtype, *values)
        if op in ("select", "if_then_else"):
            chosen = where(values[0].low, *values[1:])
            return chosen._replace(open=chosen.open | values[0].open)
        if op == "edge":
            return apply("or", apply("lt", *values[:2]), apply("ge", *values[::2]))
        return apply(op, *values)

    def integer(self, node):
        value = self.value(node)
        if value.open:
            raise Undecided
        return int(value.low)

    def places(self, window):
        """The indices of a window's elements, and which of them are inside."""
        steps = np.indices(window.shape)
        origin = [self.value(each, window.shape).low.astype("int64") for each in window.origin]
        indices, inside = [each + 0 * steps[0] for each in origin], np.ones(window.shape, bool)
        for n, (axis, count) in enumerate(zip(window.axes, window.valid, strict=True)):
            indices[axis] += 0 if window.gathers and n == 0 else steps[n]
            inside &= count is None or steps[n] < self.integer(count)
        for index, extent in zip(indices, self.arrays[window.array].low.shape, strict=True):
            inside &= (index >= 0) & (index < extent)
        return tuple(np.where(inside, each, 0) for each in indices), inside

    def source(self, source, shape, dtype):
        if isinstance(source, Window):
            array, (indices, inside) = self.arrays[source.array], self.places(source)
            value = where(inside, array.each(lambda x: x[indices]), constant(source.fill, array.dtype))
        elif isinstance(source, Node | str):
            value = self.value(Node("tile", None, (source,)) if isinstance(source, str) else source, shape)
        else:
            value = constant(source, dtype)
        return cast(dtype, value).each(lambda x: np.broadcast_to(x, shape))

    def run(self, body):
        for kind, *parts in body:
            getattr(self, f"run_{kind}")(*parts)

    def run_tile(self, name, role, shape, dtype, source):
        self.tiles[name], self.roles[name] = self.source(source, shape, dtype), role

    def run_load(self, name, source):
        self.tiles[name] = self.source(source, self.tiles[name].low.shape, self.tiles[name].dtype)

    def run_store(self, name, window, value):
        array, (indices, inside) = self.arrays[window.array], self.places(window)
        for part, new in zip(array, self.source(value or name, window.shape, array.dtype), strict=True):
            part[tuple(each[inside] for each in indices)] = new[inside]

    def run_product(self, c, a, b):
        left, right = (self.value(x) if isinstance(x, Node) else self.tiles[x] for x in (a, b))
        if isinstance(b, Node) or self.roles[b] != "Key":
            right = right.each(np.transpose)
        is_tf32 = self.program.options.get("precision") == "tf32"
        self.tiles[c] = bounds.add_product(self.tiles[c], left, right, is_tf32)

    def run_reduce(self, merge, rows, tile, is_new):
        terms = self.tiles[tile]
        if not is_new:
            terms = Bounds(*map(np.column_stack, zip(terms, self.tiles[rows], strict=True)))
        if merge == "add":
            self.tiles[rows] = bounds.total(terms, terms.dtype)
        else:
            columns = (terms.each(lambda x, n=n: x[:, n]) for n in range(terms.low.shape[1]))
            self.tiles[rows] = reduce(lambda a, b: apply(merge, a, b), columns)

    def run_argmax(self, rows, places, tile, columns):
        """The largest element and its first column, given what `rows` and `places` start from."""
        values, is_open = self.tiles[tile].low, self.tiles[tile].open.any(1)
        for name, result in ((rows, values.max(1)), (places, values.argmax(1).astype("int32"))):
            self.tiles[name] = Bounds(result, result, is_open)

    def run_scalar(self, name, value):
        self.names[name] = self.value(value)

    run_variable = run_assign = run_scalar

    def run_for(self, name, start, stop, stages, body):
        for n in range(self.integer(start), self.integer(stop)):
            self.names[name] = exactly(np.int32(n))
            self.run(body)

    def run_if(self, condition, body, otherwise):
        self.run(body if self.integer(condition) else otherwise)
