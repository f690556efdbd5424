"""What a program means, by the manual. This imports nothing of the compiler's."""

from functools import reduce

import numpy as np

from . import bounds
from .bounds import Bounds, apply, cast, exactly, where
from .programs import FLOATS, Node, Window


class Undecided(Exception):
    """A branch hangs on a value that the manual leaves open."""


class Jump(Exception):
    """A "break" or a "continue"."""


def evaluate(program):
    """The bounds of each output."""
    arrays = {name: exactly(each).each(np.copy) for name, each in program.arrays.items()}
    merged = {}
    with np.errstate(all="ignore"):
        for block in np.ndindex(program.grid):
            names = {f"b{n}": exactly(np.int32(each)) for n, each in enumerate(block)}
            Block(program, arrays, names, merged).run(program.body)
        for name, terms in merged.items():
            # A GPU's atomic sums of float32 flush subnormals.
            flushed = 2 * (len(terms) + 1) * float(np.finfo("float32").tiny)
            dtype, terms = arrays[name].dtype, stacked([arrays[name], *terms])
            arrays[name] = bounds.total(terms, dtype, least=flushed if dtype == "float32" else 0.0)
    return {name: arrays[name] for name in program.outputs}


def stacked(values):
    """Along a new last axis."""
    return Bounds(*(np.stack(parts, -1) for parts in zip(*values, strict=True)))


def unstacked(terms):
    return [terms.each(lambda x, n=n: x[..., n]) for n in range(terms.low.shape[-1])]


def reduced(merge, terms):
    """Along the last axis. "latest" keeps the last term that is not zero."""

    def join(a, b):
        if merge != "latest":
            return apply(merge, a, b)
        chosen = where(b.low != 0, b, a)
        return chosen._replace(open=chosen.open | b.open)

    return bounds.total(terms, terms.dtype) if merge == "add" else reduce(join, unstacked(terms))


def constant(value, dtype):
    is_short = dtype in FLOATS and dtype != "float64"
    return exactly(np.array(np.float32(value) if is_short else value).astype(dtype))


class Block:
    def __init__(self, program, arrays, names, merged):
        """`merged` gathers the terms that are added to each array, in no order."""
        self.program, self.arrays, self.names, self.merged = program, arrays, names, merged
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
            is_by_row = tile.low.ndim < len(shape) and self.roles.get(args[0]) != "ColumnWise"
            return tile.each(lambda x: x[:, None]) if is_by_row else tile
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

    def run_print(self, name):
        """A print changes no tile and no array."""

    def run_product(self, c, a, b):
        left, right = (self.value(x) if isinstance(x, Node) else self.tiles[x] for x in (a, b))
        if isinstance(b, Node) or self.roles[b] != "Key":
            right = right.each(np.transpose)
        is_tf32 = self.program.options.get("precision") == "tf32"
        self.tiles[c] = bounds.add_product(self.tiles[c], left, right, is_tf32)

    def run_reduce(self, merge, rows, tile, is_new):
        before = [] if is_new else [self.tiles[rows]]
        self.tiles[rows] = reduced(merge, stacked([*unstacked(self.tiles[tile]), *before]))

    def run_columns(self, merge, columns, tile, is_new):
        before = [] if is_new else [self.tiles[columns]]
        terms = unstacked(self.tiles[tile].each(np.transpose))
        self.tiles[columns], self.roles[columns] = reduced(merge, stacked([*terms, *before])), "ColumnWise"

    def run_scan(self, merge, name, tile, axis, reverse, carry):
        order = -1 if reverse else 1
        terms = unstacked(self.tiles[tile].each(lambda x: np.moveaxis(x, axis, -1)))[::order]
        before = [self.tiles[carry]] if carry else []
        states = [reduced(merge, stacked([*before, *terms[: n + 1]])) for n in range(len(terms))]
        self.tiles[name] = stacked(states[::order]).each(lambda x: np.moveaxis(x, -1, axis))
        self.roles[name] = self.roles.get(tile)
        if carry:
            self.tiles[carry] = states[-1]

    def run_merge(self, name, window, combine):
        array, (indices, inside) = self.arrays[window.array], self.places(window)
        new = array.each(np.zeros_like if combine == "add" else np.copy)
        for part, values in zip(new, self.source(name, window.shape, array.dtype), strict=True):
            part[tuple(each[inside] for each in indices)] = values[inside]
        if combine == "add":
            self.merged.setdefault(window.array, []).append(new)
        else:
            self.arrays[window.array] = apply(combine, array, new)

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
            try:
                self.run(body)
            except Jump as jump:
                if jump.args == ("break",):
                    break

    def run_while(self, name, start, stop, body):
        self.run_for(name, start, stop, None, body)

    def run_jump(self, condition, kind):
        if self.integer(condition):
            raise Jump(kind)

    def run_if(self, condition, body, otherwise):
        self.run(body if self.integer(condition) else otherwise)
