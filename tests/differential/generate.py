"""Make a random kernel that the manual allows. Its blocks never race, so it has one meaning."""

import math
import operator
import random
from contextlib import contextmanager
from typing import NamedTuple

import ml_dtypes
import numpy as np

from .programs import DTYPES, FLOAT8, FLOATS, INTEGERS, Node, Program, Window
from .variations import vary

UNARY = [
    *("exp", "exp2", "exp10", "log", "log2", "log10", "log1p", "sqrt", "rsqrt", "sigmoid", "erf"),
    *("sin", "cos", "tan", "asin", "acos", "atan", "sinh", "cosh", "tanh", "asinh", "acosh", "atanh"),
    *("floor", "ceil", "round", "nearbyint", "trunc", "fabs"),
]
BINARY = ["pow", "hypot", "fmod", "atan2", "copysign"]
OPERANDS = ["float16"] * 6 + ["bfloat16"] * 3 + ["int8"] * 3 + [*FLOAT8, "float32", "float64"]
MERGED = ["float16", "bfloat16", "float32", "float64", "int32", "uint32", "int64", "uint64"]
TABLE = 160
"""The length of an array of row numbers."""


class Tile(NamedTuple):
    name: str
    role: str
    shape: tuple
    dtype: str


class Scalar(NamedTuple):
    name: str
    dtype: str
    is_small: bool = False
    changes: bool = False
    """Whether it may depend on a variable, as what is loaded ahead must not."""
    is_variable: bool = False


def number(value, dtype="int32"):
    return Node("number", dtype, (value,))


def name_of(name, dtype="int32"):
    return Node("name", dtype, (name,))


def affine(term, factor, offset):
    return Node("add", "int32", (Node("mul", "int32", (term, number(factor))), offset))


def generate(seed):
    program = Generator(seed, has_views=seed % 6 == 0, has_collectives=seed % 6 in (1, 3)).program
    return program if 1 <= seed % 10 <= 5 else vary(program, seed)


class Generator:
    def __init__(self, seed, has_views, has_collectives):
        self.has_views = has_views
        self.random, self.numpy = random.Random(seed), np.random.default_rng(seed)
        self.operand = self.pick(*OPERANDS) if self.chance(0.9) else None
        self.rows = self.pick(*[64] * 24, 128, 32) if self.operand else self.pick(8, 24, 32, 64)
        self.widths = [self.pick(*[16] * 16, 32, 32, 32, 48, 64), 16]
        options = {"lanes": self.pick("split_rows", "contiguous")}
        if self.operand == "float32" and self.chance(0.7):
            options["precision"] = "tf32"
        if self.rows >= 64 and self.chance(0.2):
            options["warps"] = self.pick((4, 1), (4, 1), (2, 1), (2, 2))
        if self.wants_view(0.25):
            options["warps"], self.widths = (4, 2), [self.pick(32, 64), 32]
        if self.chance(0.15):
            options["blocks"] = self.pick(1, 2)
        self.program = Program(self.pick((1,), (2,), (3,), (2, 2), (1, 2)), options, self.rows, self.operand)
        self.program.is_old_gpu, self.program.has_one_variant = self.chance(1 / 6), self.chance(0.9)
        self.count, self.tiles, self.body = 0, [], self.program.body
        self.scalars = [Scalar(f"b{n}", "int32", is_small=True) for n in range(len(self.program.grid))]
        self.block = name_of("b0")
        if len(self.program.grid) == 2:
            self.block = affine(self.block, self.program.grid[1], name_of("b1"))
        self.small = self.add_array(self.numpy.integers(-3, 6, 8).astype("int32"))
        self.private = []
        self.collectives = [self.reduce_columns, self.scan, self.merge] if has_collectives else []

        steps = [self.statement] * self.pick(1, 1, 1, 1, 1, 2, 2, 3)
        steps.insert(0, self.accumulate if self.operand else self.declare)
        for step in steps + self.random.sample(self.collectives, 2 if self.collectives else 0):
            step()
        for tile in self.held():
            self.store(tile, is_whole=True)

    def pick(self, *choices):
        return self.random.choice(choices)

    def chance(self, probability):
        return self.random.random() < probability

    def fresh(self, prefix):
        self.count += 1
        return f"{prefix}{self.count}"

    def dtype(self):
        return self.pick(*DTYPES, "float32", "float32", "float32", "float16", "int32", "int32")

    # Arrays and windows.

    def edge_cases(self, dtype):
        if dtype in INTEGERS:
            info = np.iinfo(dtype)
            return [0, 1, 2, 7, info.bits, info.max, info.max - 1, info.min, info.min + 1, max(-1, info.min)]
        info = ml_dtypes.finfo(dtype)
        sizes = [0.0, 1.0, 0.5, 2.5, float(info.max), float(info.tiny), 3 * float(info.smallest_subnormal)]
        sizes += [math.inf] * (dtype != "float8_e4m3fn")
        return [math.nan, *sizes, *(-each for each in sizes)]

    def contents(self, shape, dtype, is_tame):
        if dtype == "bool":
            return self.numpy.random(shape) < 0.5
        if is_tame or self.chance(0.25):
            values = self.numpy.integers(0 if dtype[0] == "u" else -4, 5, shape).astype(dtype)
        elif dtype in INTEGERS:
            values = self.numpy.integers(np.iinfo(dtype).min, np.iinfo(dtype).max, shape, dtype, True)
        else:
            spread = self.pick(0, 0, 2, 12 if np.dtype(dtype).itemsize > 2 else 3)
            values = self.numpy.standard_normal(shape) * np.exp(spread * self.numpy.uniform(-1, 1, shape))
            values = values.astype(dtype)
        share = 0 if is_tame else self.pick(0, 0.005, 0.3)
        edges = self.numpy.choice(np.array(self.edge_cases(dtype), dtype), shape)
        return np.where(self.numpy.random(shape) < share, edges, values)

    def add_array(self, contents):
        name = self.fresh("A")
        self.program.arrays[name] = contents
        if self.chance(0.2):
            self.program.symbolic.append(name)
        return name

    def length(self, needed):
        """An array's axis, which mostly ends near where its windows do."""
        whole = needed * self.pick(1, 1, 2, 3)
        return max(1, whole + self.pick(0, 0, 0, 16, 16, -8, -8, -1, -5, 3, 1 - needed))

    def small_value(self, is_fixed=False):
        """A scalar from -3 to about 10."""
        names = [x.name for x in self.scalars if x.is_small and not (is_fixed and x.changes)]
        if self.chance(0.3):
            return Node("array", "int32", (self.small, number(self.random.randrange(8))))
        return name_of(self.pick(*names, names[-1], names[-1]))

    def start(self, extent, is_fixed):
        if self.chance(0.3):
            return number(self.pick(0, 0, 0, 8, 1))
        offset = number(self.pick(0, 0, 0, 0, 0, 8, -8, 1, -3))
        return affine(self.small_value(is_fixed), self.pick(extent, extent, 16, 8, 1), offset)

    def window_on(self, array, shape, origin, axes, is_fixed=False, is_target=False):
        dtype, valid = str(self.program.arrays[array].dtype), [None] * len(shape)
        for n, extent in enumerate(shape):
            if self.chance(0.15):
                valid[n] = affine(self.small_value(is_fixed), -self.pick(1, 8), number(extent))
        gathers = len(shape) == 2 and self.chance(0.15)
        if gathers:
            # A store's rows differ from each other.
            rows = self.program.arrays[array].shape[axes[0]]
            table = (
                self.numpy.permutation(TABLE) - 4 if is_target else self.numpy.integers(-2, rows + 2, TABLE)
            )
            table = self.add_array(table.astype(self.pick("int32", "int32", "int64", "int16")))
            origin[axes[0]] = Node("array", str(self.program.arrays[table].dtype), (table, name_of("i")))
            valid[0] = valid[0] or number(shape[0] - self.pick(0, 3))
        fill = 0 if is_target or self.chance(0.7) else 1 if is_fixed else self.constant(dtype).args[0]
        return Window(array, tuple(origin), shape, tuple(axes), tuple(valid), fill, gathers)

    def window(self, shape, dtype, is_fixed=False):
        """A window on a new array."""
        rank = len(shape) + self.chance(0.25)
        axes = list(range(rank - len(shape), rank))
        axes = self.random.sample(range(rank), len(shape)) if self.chance(0.3) else axes
        sizes, origin = [3] * rank, [self.small_value(is_fixed) for _ in range(rank)]
        for axis, extent in zip(axes, shape, strict=True):
            sizes[axis], origin[axis] = self.length(extent), self.start(extent, is_fixed)
        array = self.add_array(self.contents(sizes, dtype, is_tame=is_fixed and self.chance(0.7)))
        return self.window_on(array, shape, origin, axes, is_fixed)

    def private_window(self, array, shape, is_target):
        """A window on the running block's own part of an output."""
        axes = self.pick((1, 2), (1, 2), (1, 2), (2, 1))[-len(shape) :]
        origin = [self.block, self.start(8, False), self.start(8, False)]
        return self.window_on(array, shape, origin, axes, is_target=is_target)

    def add_output(self, shape, dtype):
        self.program.outputs.append(self.add_array(self.contents(shape, dtype, is_tame=True)))
        return self.program.outputs[-1]

    # Expressions. `place` is the shape of the tile whose elements they give, and () for a scalar.

    def constant(self, dtype, may_be_zero=True):
        if dtype == "bool":
            return number(self.chance(0.5), dtype)
        values = [*self.edge_cases(dtype), 3, 3, 5, 8, *([0.1, -0.3] if dtype in FLOATS else [])]
        return number(self.pick(*(each for each in values if each or may_be_zero)), dtype)

    def element(self, dtype, place, reads_tiles):
        """An element of a tile or of an array."""
        tiles = [x for x in self.held() if reads_tiles and x.shape == place[: len(x.shape)]]
        tiles += [x for x in self.tiles if reads_tiles and x.role == "ColumnWise" and x.shape == place[1:]]
        staged = [x for x in self.tiles if reads_tiles and place and x.role == "Staged"]
        view = self.view(place, dtype) if reads_tiles and len(place) == 2 and self.wants_view(0.3) else None
        if view:
            found = view
        elif staged and self.chance(0.4):
            tile = self.pick(*staged)
            found = Node("staged", tile.dtype, (tile.name, *(self.index(n, place) for n in tile.shape)))
        elif tiles and self.chance(0.85):
            tile = self.pick(*([x for x in tiles if x.dtype == dtype and self.chance(0.7)] or tiles))
            found = Node("tile", tile.dtype, (tile.name,))
        else:
            shape = [self.pick(5, 16, 33) for _ in range(max(1, len(place)))]
            array = self.add_array(self.contents(shape, dtype, is_tame=False))
            found = Node("array", dtype, (array, *(self.index(n, place) for n in shape)))
        return found if found.dtype == dtype else Node("cast", dtype, (found,))

    def wants_view(self, probability):
        return self.has_views and self.chance(probability)

    def view(self, shape, dtype):
        """A view of `shape` on any matrix, by preference one of `dtype`. None if all are too small."""
        choices = [
            (tile, order)
            for tile in self.tiles
            for order in (1, -1)
            if len(tile.shape) == 2 and all(map(operator.ge, tile.shape, shape[::order]))
        ]
        if not choices:
            return None
        tile, order = self.pick(
            *([x for x in choices if x[0].dtype == dtype and self.chance(0.8)] or choices)
        )
        bounds = []
        for length, extent in zip(shape[::order], tile.shape, strict=True):
            start = self.random.randrange(0, extent - length + 1, self.pick(16, 16, 16, 8, 1))
            bounds.append(slice(start, start + length))
        return Node("view", tile.dtype, (tile.name, tuple(bounds), order == -1))

    def index(self, extent, place):
        if not place:
            return number(self.random.randrange(extent))
        term = affine(name_of(self.pick(*"ij"[: len(place)])), self.pick(1, 1, 3), self.small_value(True))
        if self.chance(0.3):
            term = Node("floordiv", "int32", (term, number(self.pick(2, 3))))
        if self.chance(0.5):
            return Node("floormod", "int32", (term, number(extent)))
        return Node("min", "int32", (Node("max", "int32", (term, number(0))), number(extent - 1)))

    def leaf(self, dtype, place, is_fixed):
        names = [name_of(x.name, x.dtype) for x in self.scalars if not (is_fixed and x.changes)]
        found = self.pick(*names, *map(name_of, "ij"[: len(place)] * 2))
        return found if found.dtype == dtype else Node("cast", dtype, (found,))

    def expression(self, dtype, place, depth, is_fixed=False, reads_tiles=True):
        """It always reads an element, since int32 arithmetic on coordinates alone does not wrap."""

        def inner(dtype):
            return self.expression(dtype, place, depth - self.pick(1, 1, 2), is_fixed, reads_tiles)

        def other(dtype, may_be_zero=True):
            kind = self.random.random()
            if kind < 0.25:
                return self.constant(dtype, may_be_zero)
            return self.leaf(dtype, place, is_fixed) if kind < 0.4 else inner(dtype)

        if depth <= 0:
            return self.element(dtype, place, reads_tiles)
        if self.chance(0.15):
            return Node("cast", dtype, (inner(self.pick(*(x for x in DTYPES if x != dtype))),))
        if self.chance(0.15):
            op = self.pick("select", "select", "if_then_else")
            return Node(op, dtype, (inner("bool"), inner(dtype), other(dtype)))
        if dtype == "bool":
            op = self.pick("lt", "le", "gt", "ge", "eq", "ne", "and", "or", "xor", "not", "isnan")
            if op in ("not", "isnan"):
                return Node(op, dtype, (inner("bool" if op == "not" else self.pick("float32", "float16")),))
            kind = dtype if op in ("and", "or", "xor") else self.dtype()
            first = inner(kind)
            return Node(op, dtype, (first, first if self.chance(0.1) else other(kind)))
        if self.chance(0.1):  # What a simplifier is tempted by.
            a, b = inner(dtype), inner(dtype)
            return Node("sub", dtype, (self.pick(a, Node("add", dtype, (a, b))), a))
        ops = ["add", "sub", "mul", "min", "max"] * 2
        if dtype in INTEGERS:
            ops += ["floordiv", "floormod", "truncdiv", "truncmod", "and", "or", "xor", "shl", "shr", "not"]
            ops += ["abs", "neg"] * (dtype[0] == "i")
        else:
            ops += ["div", "div", "neg", *self.random.sample(UNARY, 6), self.pick(*BINARY)]
        op = self.pick(*ops)
        if (op == "pow" and dtype in ("bfloat16", *FLOAT8)) or (op == "fabs" and dtype in FLOAT8):
            op = "add"  # TVM has no such function.
        if op in (*UNARY, "not", "abs", "neg"):
            return Node(op, dtype, (inner(dtype),))
        if op in ("shl", "shr"):
            count = Node("and", dtype, (inner(dtype), number(self.pick(7, 127), dtype)))
            count = self.pick(count, inner(dtype), number(self.pick(1, 3, 7), dtype))
            return Node(op, dtype, (inner(dtype), count))
        return Node(op, dtype, (inner(dtype), other(dtype, may_be_zero=op in ("min", "max"))))

    def source(self, shape, dtype):
        view = self.view(shape, dtype) if len(shape) == 2 and self.wants_view(0.3) else None
        if view:
            return view
        kind, alike = self.random.random(), [x for x in self.held() if x.shape == shape[: len(x.shape)]]
        if kind < 0.1:
            return self.constant(dtype).args[0]
        if kind < 0.2 and alike:
            return self.pick(*alike).name
        if kind < 0.35 and self.private:
            return self.private_window(self.pick(*self.private), shape, is_target=False)
        given = dtype if self.chance(0.8) else self.dtype()
        if kind < 0.55 or not alike:
            return self.window(shape, given)
        return self.expression(given, shape, self.pick(1, 2, 3))

    # Statements.

    def held(self):
        return [x for x in self.tiles if x.role in ("Tile", "BounceTile", "RowWise")]

    def add_tile(self, role, shape, dtype, source):
        tile = Tile(self.fresh("t"), role, shape, dtype)
        self.body.append(("tile", *tile, source))
        self.tiles.append(tile)
        return tile

    @contextmanager
    def scope(self):
        outer = self.body, self.tiles, self.scalars
        self.body, self.tiles, self.scalars = [], list(self.tiles), list(self.scalars)
        yield self.body
        self.body, self.tiles, self.scalars = outer

    def statement(self, depth=0):
        kinds = [self.declare, self.load, self.load, self.reduce, self.reduce, self.store, self.scalar]
        kinds += [self.stage] * self.chance(0.4) + [self.product] * bool(self.operand) + self.collectives
        if depth < 2 and self.chance(0.2):
            self.pick(self.loop, self.branch)(depth + 1)
        else:
            self.pick(*kinds)()

    def statements(self, depth):
        known = len(self.held())
        for _ in range(self.pick(1, 1, 2)):
            self.statement(depth)
        for tile in self.held()[known:]:
            self.store(tile)

    def declare(self, role=None):
        role = role or self.pick("Tile", "BounceTile", "BounceTile", "RowWise")
        shape = (self.rows,) if role == "RowWise" else (self.rows, self.pick(*self.widths, self.widths[0]))
        dtype = self.dtype()
        return self.add_tile(role, shape, dtype, self.source(shape, dtype))

    def stage(self):
        shape, dtype = (self.pick(8, 16), 32), self.pick(*(x for x in DTYPES if x != "bool"))
        self.add_tile("Staged", shape, dtype, self.window(shape, dtype, is_fixed=True))

    def load(self):
        tile = self.pick(*self.held())
        is_function = self.chance(0.7)
        source = self.expression(tile.dtype, tile.shape, self.pick(2, 3)) if is_function else None
        self.body.append(("load", tile.name, source or self.source(tile.shape, tile.dtype)))

    def store(self, tile=None, is_whole=False):
        tile = tile or self.pick(*self.held())
        dtype = tile.dtype if self.chance(0.7) else self.dtype()
        if is_whole:  # The blocks share this array, and most of the tile lands in it.
            blocks, shift = math.prod(self.program.grid), self.pick(0, 0, 0, 0, -8, 3)
            sizes = [
                blocks * self.rows + self.pick(0, 0, -5),
                *(x + self.pick(0, 0, -1, 8) for x in tile.shape[1:]),
            ]
            origin = [affine(self.block, self.rows, number(shift)), number(0)][: len(sizes)]
            order = self.pick(1, 1, 1, -1)
            array, axes = self.add_output(sizes[::order], dtype), tuple(range(len(sizes)))[::order]
            window = Window(array, tuple(origin[::order]), tile.shape, axes, (None,) * len(sizes), 0, False)
        else:
            if not self.private or self.chance(0.5):
                sizes = [math.prod(self.program.grid), self.length(self.rows), self.length(self.widths[0])]
                self.private.append(self.add_output(sizes, dtype))
            window = self.private_window(self.pick(*self.private), tile.shape, is_target=True)
        has_function = not is_whole and tile.role != "ColumnWise" and self.chance(0.6)
        value = self.expression(dtype, tile.shape, 2) if has_function else None
        self.body.append(("store", tile.name, window, value))

    def reduce(self):
        tiles = [x for x in self.tiles if x.role == "BounceTile"]
        tile = self.pick(*tiles) if tiles else self.declare("BounceTile")
        if tile.dtype in INTEGERS and self.chance(0.25):
            columns = self.add_tile("BounceTile", tile.shape, "int32", name_of("j"))
            rows = self.add_tile("RowWise", (self.rows,), tile.dtype, int(np.iinfo(tile.dtype).min))
            places = self.add_tile("RowWise", (self.rows,), "int32", 0)
            self.body.append(("argmax", rows.name, places.name, tile.name, columns.name))
            return
        merges = ["max"] + ["add", "add", "min"] * (tile.dtype != "bool") + ["xor"] * (tile.dtype in INTEGERS)
        merge, shape = self.pick(*merges), (self.rows,)
        old = [x for x in self.tiles if (x.role, x.dtype) == ("RowWise", tile.dtype)]
        is_new = merge in ("max", "add") and self.chance(0.5)
        if is_new:
            self.tiles.append(rows := Tile(self.fresh("t"), "RowWise", shape, tile.dtype))
        else:
            rows = self.pick(*old) if old else None
            rows = rows or self.add_tile("RowWise", shape, tile.dtype, self.source(shape, tile.dtype))
        self.body.append(("reduce", merge, rows.name, tile.name, is_new))

    def matrix(self):
        tiles = [x for x in self.held() if len(x.shape) == 2]
        return self.pick(*tiles) if tiles and self.chance(0.7) else self.declare("Tile")

    def vector(self, role, length, dtype):
        """One that is there, or else a new one."""
        old = [x for x in self.tiles if (x.role, x.shape, x.dtype) == (role, (length,), dtype)]
        if old and self.chance(0.7):
            return self.pick(*old)
        return self.add_tile(role, (length,), dtype, self.pick(1, self.window((length,), dtype)))

    def merge_of(self, dtype):
        if dtype == "bool":
            return "max"
        return self.pick("add", "add", "max", "xor" if dtype in INTEGERS else "min")

    def reduce_columns(self):
        tile = self.matrix()
        merge = self.merge_of(tile.dtype)
        is_new = merge in ("max", "add") and self.chance(0.5)
        if is_new:
            columns = Tile(self.fresh("t"), "ColumnWise", tile.shape[1:], tile.dtype)
            self.tiles.append(columns)
        else:
            columns = self.vector("ColumnWise", tile.shape[1], tile.dtype)
        self.body.append(("columns", merge, columns.name, tile.name, is_new))
        self.store(columns)
        self.body.append(("load", tile.name, self.expression(tile.dtype, tile.shape, 1)))

    def scan(self):
        vectors = [x for x in self.tiles if len(x.shape) == 1]
        tile = self.pick(*vectors) if vectors and self.chance(0.3) else self.matrix()
        axis, carry = self.random.randrange(len(tile.shape)), None
        if len(tile.shape) == 2 and self.chance(0.5):
            carry = self.vector("RowWise" if axis else "ColumnWise", tile.shape[1 - axis], tile.dtype)
        merge = self.merge_of(tile.dtype)
        if tile.dtype == "bool" or (tile.dtype in INTEGERS and self.chance(0.4)):
            merge = "latest"  # It shows any change of order.
        result = tile._replace(name=self.fresh("t"), role="Tile" if len(tile.shape) == 2 else tile.role)
        self.body.append(
            ("scan", merge, result.name, tile.name, axis, self.chance(0.3), carry and carry.name)
        )
        self.tiles.append(result)
        for each in (result, carry):
            if each and each.role == "ColumnWise":
                self.store(each)

    def merge(self):
        """All blocks merge into one array, which nothing else touches."""
        tile = self.pick(*(x for x in self.tiles if x in self.held() or x.role == "ColumnWise"))
        array = self.add_output([self.length(extent) for extent in tile.shape], self.pick(*MERGED, "float32"))
        origin = [self.start(8, False) for _ in tile.shape]
        window = self.window_on(array, tile.shape, origin, range(len(tile.shape)), is_target=True)
        self.body.append(("merge", tile.name, window, self.pick("add", "add", "max", "min")))

    def accumulator(self):
        dtype = {"int8": "int32", "float64": "float64"}.get(self.operand, "float32")
        old = [x for x in self.held() if x.role != "RowWise" and x.dtype == dtype]
        if old and self.chance(0.7):
            return self.pick(*old)
        shape = (self.rows, self.pick(*self.widths))
        source = 0 if self.chance(0.6) else self.source(shape, dtype)
        return self.add_tile(self.pick("Tile", "BounceTile"), shape, dtype, source)

    def operand_from_tiles(self, role, shape):
        """An operand that is a view, or is made from one or from a function of tiles."""
        if self.chance(0.4) or self.view(shape, self.operand) is None:
            larger = tuple(extent + self.pick(0, 0, 32) for extent in shape[:: self.pick(1, -1)])
            if min(larger) * np.dtype(self.operand).itemsize < 32:
                larger = tuple(max(extent, 32) for extent in larger)
            window = self.window(larger, self.operand, is_fixed=True)
            self.add_tile(self.pick("Staged", "Query", "Key"), larger, self.operand, window)
        view = self.view(shape, self.pick(self.operand, self.operand, "float32"))
        if view.dtype == self.operand and role != "Key" and self.chance(0.5):
            return Tile(view, role, shape, self.operand)
        source = view if self.chance(0.8) else self.expression(self.operand, shape, 1)
        return self.add_tile(role, shape, self.operand, source)

    def make_operand(self, role, shape):
        if self.wants_view(0.7):
            return self.operand_from_tiles(role, shape)
        old = [x for x in self.tiles if (x.role, x.shape) == (role, shape)]
        if old and self.chance(0.5):
            return self.pick(*old)
        kind, alike = self.random.random(), [x for x in self.held() if x.shape == shape]
        if role == "Query" and alike and kind < 0.4:
            source = self.pick(self.pick(*alike).name, self.expression(self.operand, shape, 1))
        elif kind > 0.9:
            source = self.pick(1, self.expression(self.operand, shape, 1, is_fixed=True, reads_tiles=False))
        else:
            given = self.operand if self.chance(0.85) else self.pick("float32", "int8", "float16")
            source = self.window(shape, given, is_fixed=True)
        return self.add_tile(role, shape, self.operand, source)

    def product(self, c=None):
        c = c or self.accumulator()
        depth = self.pick(32, 64) if np.dtype(self.operand).itemsize == 1 else self.pick(16, 32, *self.widths)
        a, role = self.make_operand("Query", (self.rows, depth)), self.pick("Key", "Value")
        b = self.make_operand(role, (c.shape[1], depth)[:: 1 if role == "Key" else -1])
        self.body.append(("product", c.name, a.name, b.name))

    def accumulate(self):
        c = self.accumulator()
        if self.chance(0.55):
            self.product(c)
        else:
            self.loop(1, lambda: self.product(c))

    def scalar(self):
        variables = [x for x in self.scalars if x.is_variable]
        if variables and self.chance(0.7):
            old = self.pick(*variables)
            step = number(1) if old.is_small else self.expression(old.dtype, (), 1)
            op = "xor" if old.dtype == "bool" else "add"
            self.body.append(("assign", old.name, Node(op, old.dtype, (name_of(old.name, old.dtype), step))))
            return
        is_variable, is_small = self.chance(0.5), self.chance(0.5)
        dtype = "int32" if is_small else self.dtype()
        value = self.small_value(True) if is_small else self.expression(dtype, (), 2, is_fixed=True)
        if is_small and self.chance(0.4):
            value = Node(self.pick("floordiv", "floormod"), dtype, (value, self.small_value(True)))
        self.scalars.append(Scalar(self.fresh("s"), dtype, is_small, is_variable, is_variable))
        self.body.append(("variable" if is_variable else "scalar", self.scalars[-1].name, value))

    def loop(self, depth, first=None):
        start = number(self.pick(0, 0, 0, 1))
        stop = number(self.pick(2, 3, 4))
        if self.chance(0.5):
            stop = Node("min", "int32", (affine(self.small_value(True), 1, number(1)), number(4)))
        name, stages = self.fresh("k"), self.pick(None, 1, 2, 2, 3)
        with self.scope() as body:
            self.scalars.append(Scalar(name, "int32", is_small=True))
            if first:
                first()
            if not first or self.chance(0.3):
                self.statements(depth)
        self.body.append(("for", name, start, stop, stages, body))

    def branch(self, depth):
        dtype = self.pick("int32", "uint8")
        condition = self.pick(
            Node("edge", "bool", (self.small_value(), number(1), self.pick(number(3), self.small_value()))),
            Node(self.pick("lt", "ne", "ge"), "bool", (self.small_value(), number(1))),
            Node("lt", "bool", (self.expression(dtype, (), 2), number(2, dtype))),
        )
        with self.scope() as body:
            self.statements(depth)
        with self.scope() as otherwise:
            if self.chance(0.5):
                self.statements(depth)
        self.body.append(("if", condition, body, otherwise))
