"""Write a program as a user would, with the public tile primitives and TVMScript's functions."""

import operator

import tvm
from tvm.script import tirx as T

import tvm_tile as tt
from tvm_tile import ir
from tvm_tile.lowering.launcher import UNALIGNED
from tvm_tile.tile.formulas import Elementwise

from .programs import FLOAT8, Node, Window

OPERATIONS = {
    **{name: getattr(operator, name) for name in ("add", "sub", "mul", "neg", "floordiv", "xor")},
    **{name: getattr(operator, name) for name in ("lt", "le", "gt", "ge", "eq", "ne")},
    **{"and": operator.and_, "or": operator.or_, "not": operator.invert, "div": operator.truediv},
    **{"shl": operator.lshift, "shr": operator.rshift, "floormod": operator.mod},
    **{"select": T.Select, "edge": tt.edge, "fabs": T.abs},
}
ON_TILES = {
    **{name: each for name, each in OPERATIONS.items() if name not in ("select", "edge", "fabs")},
    **{name: getattr(tt, name) for name in ("exp", "log", "sqrt", "rsqrt", "tanh", "erf", "sin", "floor")},
    **{"select": tt.where, "min": tt.minimum, "max": tt.maximum, "abs": abs, "fabs": tt.abs},
}


def build(program, engine):
    """The program as a PrimFunc of its arrays."""
    with ir.IRBuilder() as builder, ir.builder.prim_func(s_tir=True):
        ir.builder.func_name("main")
        names = {}
        for name, array in program.arrays.items():
            sizes = [tvm.ir.Var(f"{name}_{n}", "int32") for n in range(array.ndim)]
            shape = sizes if name in program.symbolic else array.shape
            names[name] = ir.builder.arg(name, ir.buffer(name, shape, str(array.dtype), "global"))
        with tt.grid(*program.grid, engine=engine, **program.options) as axes:
            axes = axes if len(program.grid) > 1 else [axes]
            writer = TerseWriter if program.is_terse else Writer
            writer(names | {f"b{n}": axis for n, axis in enumerate(axes)}).write(program.body)
    if not program.has_one_variant:
        return builder.get()
    unaligned = [name for name, array in program.arrays.items() if array.shape[-1] * array.itemsize % 16]
    return builder.get().with_attr(UNALIGNED, unaligned)


def operation(op, *args):
    result = (OPERATIONS.get(op) or getattr(T, op))(*args)
    return result.asobject() if isinstance(result, tvm.runtime.ObjectConvertible) else result


class Writer:
    def __init__(self, names):
        self.names, self.cells = names, {}

    def value(self, node, *at):
        op, dtype, args = node
        if op == "number":
            return tvm.tirx.const(args[0], dtype)
        if op == "name":
            return at["ij".index(args[0])] if args[0] in ("i", "j") else self.names[args[0]]
        if op == "tile":
            tile = self.names[args[0]]
            return tile[at[-1:] if isinstance(tile, tt.ColumnWise) else at[: len(tile.shape)]]
        if op == "view":
            return self.view(*args)[at]
        if op in ("array", "staged"):
            return self.names[args[0]][tuple(self.value(each, *at) for each in args[1:])]
        values = [self.value(each, *at) for each in args]
        return T.Cast(dtype, *values) if op == "cast" else operation(op, *values)

    def view(self, name, bounds, is_transposed):
        view = self.names[name][bounds]
        return view.T if is_transposed else view

    def source(self, source):
        if isinstance(source, Window):

            def origin(*at):
                return [self.value(each, *at) for each in source.origin]

            return tt.Strided(
                self.names[source.array],
                origin if source.gathers else origin(),
                source.shape,
                axes=source.axes,
                valid=[each and self.value(each) for each in source.valid],
                fill=source.fill,
            )
        if isinstance(source, Node) and source.op == "view":
            return self.view(*source.args)
        if isinstance(source, Node):
            return lambda *at: self.value(source, *at)
        return self.names[source] if isinstance(source, str) else tt.Filled(source)

    def write(self, body):
        for kind, *parts in body:
            getattr(self, f"write_{kind}")(*parts)

    def write_tile(self, name, role, shape, dtype, source):
        self.names[name] = getattr(tt, role)(shape, self.source(source), dtype=dtype, name=name)

    def write_load(self, name, source):
        self.names[name].load(self.source(source))

    def write_store(self, name, window, value):
        self.names[name].store(self.source(window), value and self.source(value))

    def write_print(self, name):
        """A step that must change no result. Hardly any element is printed."""
        tile = self.names[name]
        tile.print(where=lambda *at: T.Cast("float32", tile[at]) == 1234.5)

    def write_product(self, c, a, b):
        self.names[c].add_product(self.source(a), self.source(b))

    def write_reduce(self, merge, rows, tile, is_new):
        tile = self.names[tile]
        method = {"max": tile.row_max, "add": tile.row_sum}.get(merge)
        if is_new:
            self.names[rows] = method()
        elif method:
            method(into=self.names[rows])
        else:
            tt.reduce_rows([self.names[rows]], [tile], lambda a, b: [operation(merge, a[0], b[0])])

    def write_columns(self, merge, columns, tile, is_new):
        tile = self.names[tile]
        method = {"max": tile.column_max, "add": tile.column_sum}.get(merge)
        if is_new:
            self.names[columns] = method()
        elif method:
            method(into=self.names[columns])
        else:
            tt.reduce_columns([self.names[columns]], [tile], lambda a, b: [operation(merge, a[0], b[0])])

    def write_scan(self, merge, name, tile, axis, reverse, carry):
        def join(earlier, later):
            if merge == "latest":
                return T.Select(T.Cast("bool", later), later, earlier)
            return operation(merge, earlier, later)

        tile, options = self.names[tile], {"carry": self.names.get(carry), "reverse": reverse}
        self.names[name] = (
            tile.cumsum(axis, **options) if merge == "add" else tt.scan(tile, join, axis, **options)
        )

    def write_merge(self, name, window, combine):
        self.names[name].store(self.source(window), combine=combine)

    def write_argmax(self, *names):
        def merge(a, b):
            is_first = (a[0] > b[0]) | ((a[0] >= b[0]) & (a[1] < b[1]))
            return [T.Select(is_first, *pair) for pair in zip(a, b, strict=True)]

        rows, places, tile, columns = (self.names[each] for each in names)
        tt.reduce_rows([rows, places], [tile, columns], merge)

    def write_scalar(self, name, value):
        self.names[name] = tt.scalar(self.value(value), name)

    def write_variable(self, name, value):
        self.cells[name] = ir.builder.alloc_buffer((1,), value.dtype, scope="local", layout=None)
        self.write_assign(name, value)
        self.names[name] = self.cells[name][0]

    def write_assign(self, name, value):
        ir.builder.buffer_store(self.cells[name], self.value(value), [0])

    def write_for(self, name, start, stop, stages, body):
        span = self.value(start), self.value(stop)
        with tt.pipeline(*span, stages=stages) if stages else ir.builder.serial(*span) as self.names[name]:
            self.write(body)

    def write_while(self, name, start, stop, body):
        counter, end = f"{name}_next", tt.scalar(self.value(stop), "end")
        self.write_variable(counter, start)
        with ir.builder.While(self.names[counter] < end):
            self.names[name] = tt.scalar(self.names[counter], name)
            ir.builder.buffer_store(self.cells[counter], self.names[name] + 1, [0])
            self.write(body)

    def write_jump(self, condition, kind):
        with ir.builder.If(self.value(condition)), ir.builder.Then():
            T.evaluate(T.break_loop() if kind == "break" else T.continue_loop())

    def write_if(self, condition, body, otherwise):
        with ir.builder.If(self.value(condition)):
            with ir.builder.Then():
                self.write(body)
            if otherwise:
                with ir.builder.Else():
                    self.write(otherwise)


class TerseWriter(Writer):
    def source(self, source):
        if isinstance(source, Node):
            return self.formula(source)
        if not isinstance(source, Window):
            return super().source(source) if isinstance(source, str) else source
        is_plain = not (source.gathers or any(source.valid) or source.fill)
        if not is_plain or list(source.axes) != sorted(source.axes):
            return super().source(source)
        starts, lengths = (
            [self.value(each) for each in source.origin],
            dict(zip(source.axes, source.shape, strict=True)),
        )
        indices = [slice(at, at + lengths[n]) if n in lengths else at for n, at in enumerate(starts)]
        return self.names[source.array][tuple(indices)]

    def formula(self, node):
        """A matrix's formula where the node has one, and else a function of the position."""
        op, dtype, args = node
        if op == "view":
            return self.view(*args)
        if op == "tile" and len(self.names[args[0]].shape) == 2:
            return self.names[args[0]]
        # Formulas compute 8-bit floats in float32.
        if (op == "cast" or op in ON_TILES) and not any(each.dtype in FLOAT8 for each in (node, *args)):
            operands = [self.formula(each) for each in args]
            if any(isinstance(each, Elementwise) for each in operands):
                operands = [self.shorter(*pair) for pair in zip(args, operands, strict=True)]
                return operands[0].astype(dtype) if op == "cast" else ON_TILES[op](*operands)
        return lambda *at: self.value(node, *at)

    def shorter(self, node, operand):
        """What may stand for an operand beside a matrix of its own dtype."""
        if node.op == "number":
            return node.args[0]
        return self.names[node.args[0]] if node.op == "tile" else operand
