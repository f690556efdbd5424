"""Keep a kernel's windows and reads inside their arrays, whatever their indices turn out to be."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial

import tvm
from tvm import tirx

from tvm_tile import ir
from tvm_tile.ir import Expr
from tvm_tile.ops import call
from tvm_tile.tile import graph, primitives
from tvm_tile.tile.blocks import shape_of
from tvm_tile.tile.primitives import DECLARE, INSIDE, LOAD, STORE, STRIDED
from tvm_tile.tile.ranges import MAX_EXTENT
from tvm_tile.tile.sharing import LET, share_lookups

from . import read_bounds
from .overflow import Overflow
from .tree import Assign, Branch, Kernel, Loop, Node, Primitive, primitives_in, resolve, scalar_code


def guard_windows(kernel: Kernel, on_host: bool) -> None:
    """Count each element that may lie outside its array as outside its window too, and guard other reads.

    A window itself tests only the far ends of its rows and columns. What the loops' bounds prove is free.
    """
    guard = _Guard(kernel, on_host)
    code = [[each.stmt for each in primitives_in(kernel.body)], scalar_code(kernel.body)]
    arrays = {load.source for load in ir.array_reads(code)}
    for size in {size for array in arrays for size in array.shape if isinstance(size, ir.Var)}:
        # The launch checks the upper bound, and runs no block if the grid is empty.
        number = partial(ir.cast, ir.dtype_of(size))
        is_needed = any(ir.proves(each <= 0) for each in ir.substitute(kernel.extents, {size: number(0)}))
        guard.analyzer.bind(size, tvm.ir.Range(number(int(is_needed)), number(MAX_EXTENT + 1)))
    with ExitStack() as scopes:
        for axis, extent in zip(kernel.axes, kernel.extents, strict=True):
            scopes.enter_context(guard.analyzer.constraint_scope(tirx.all(axis >= 0, axis < extent)))
            guard.analyzer.bind(axis, tvm.ir.Range(extent))
        kernel.body = [guard.node(each) for each in kernel.body]


class _Guard:
    def __init__(self, kernel: Kernel, on_host: bool) -> None:
        self.analyzer, self.definitions, self.on_host = ir.Analyzer(), kernel.definitions(), on_host
        self.kernel = kernel
        self.position = ir.Var("i", "int32"), ir.Var("j", "int32")
        self.overflow = Overflow(kernel, self.analyzer, self.position)
        self.conditions = 0
        """How many tests surround the code that is being guarded."""

    def proves(self, condition: Expr) -> bool:
        return bool(self.analyzer.can_prove(resolve(condition, self.definitions)))

    @contextmanager
    def assuming(self, condition: Expr) -> Iterator[None]:
        self.conditions += 1
        with self.analyzer.constraint_scope(self.settled([condition])):
            yield
        self.conditions -= 1

    def node(self, node: Node) -> Node:
        match node:
            case Primitive(stmt):
                return Primitive(tirx.Evaluate(self.step(stmt.value)))
            case Assign(stmt):
                return self.assignment(stmt)
            case Loop():
                span = (resolve(each, self.definitions) for each in (node.start, node.count))
                start, count = self.value(node.start), self.value(node.count)
                self.analyzer.bind(node.var, tvm.ir.Range.from_min_extent(*span))
                self.overflow.add_loop(node)
                return replace(node, start=start, count=count, body=[self.node(each) for each in node.body])
            case Branch(condition, body, otherwise):
                with self.assuming(condition):
                    body = [self.node(each) for each in body]
                with self.assuming(tirx.Not(condition)):
                    otherwise = [self.node(each) for each in otherwise]
                return replace(node, condition=self.value(condition), body=body, otherwise=otherwise)
        raise AssertionError(f"a {type(node).__name__} comes only after scheduling")

    def assignment(self, store: ir.Stmt) -> Node:
        element = store.buffer[tuple(self.value(self.overflow.exact(each)) for each in store.indices)]
        node = Assign(ir.assign(element, self.value(self.overflow.scalar(store.value))))
        tests = read_bounds.range_tests(element, self.proves)
        return Branch(ir.all_of(tests), [node], []) if tests else node

    def step(self, step: Expr) -> Expr:
        args, is_store = list(primitives.at(step, *self.position).args), ir.is_call(step, STORE)
        is_map = is_store or any(ir.is_call(step, op) for op in (LOAD, *DECLARE.values()))
        bounds = [at >= 0 for at in self.position]
        if is_map:
            bounds += [at < size for at, size in zip(self.position, shape_of(args[0]), strict=False)]
        with self.analyzer.constraint_scope(ir.all_of(bounds)):
            if is_map:
                args[-1] = self.overflow.exact(args[-1])
            if is_store:
                # A store's value is computed only where its window is.
                tile, target, value = args
                element = target.args[0]
                ends = map(tirx.LT, element.indices, map(ir.i32, element.source.shape))
                with self.analyzer.constraint_scope(self.settled(list(ends))):
                    value = self.value(value)
                args = [tile, self.window(target, is_target=True), value]
            else:
                args = [self.value(each) for each in args]
        coordinates = dict(zip(self.position, primitives.coordinates(2), strict=True))
        return ir.substitute(ir.Call(step.op, args, ret_ty=step.ty), coordinates)

    def settled(self, conditions: Sequence[Expr]) -> Expr:
        """Those of the conditions that read no memory, which may change before they matter."""
        resolved = (resolve(each, self.definitions) for each in conditions)
        return ir.all_of(each for each in resolved if not ir.collect(each, ir.Load))

    def value(self, node: Expr) -> Expr:
        """`node` with its windows and its reads guarded."""
        if ir.is_call(node, STRIDED):
            return self.window(node, is_target=False)
        if ir.is_call(node, LET):
            node = ir.replace_calls(node, STRIDED, lambda each: self.window(each, is_target=False))
            return read_bounds.guard_lets(self.kernel, node)
        parts = graph.operands(node)
        if isinstance(node, ir.Load):
            parts = [share_lookups(self.overflow.exact(each)) for each in parts]
        if isinstance(node, ir.Call) and graph.is_choice(node):
            test, then, otherwise = parts
            with self.assuming(test):
                then = self.value(then)
            with self.assuming(tirx.Not(test)):
                otherwise = self.value(otherwise)
            return graph.rebuild(node, [self.value(test), then, otherwise])
        tests = 1 if graph.is_choice(node) else 0
        self.conditions += tests
        node = graph.rebuild(node, [self.value(each) for each in parts])
        self.conditions -= tests
        if not isinstance(node, ir.Load):
            return node
        if not self.conditions:
            read_bounds.refuse_outside(node)
        return read_bounds.guarded(self.kernel, node, self.proves)

    def window(self, window: Expr, is_target: bool) -> Expr:
        element, inside, fill = self.overflow.window(window).args
        inside, fill = self.value(inside), self.value(fill)
        row, rows, column, columns = inside.args
        limits = (row, rows), (column, columns)
        indices = [self.value(share_lookups(index)) for index in element.indices]
        tests = []
        for index, extent in zip(indices, map(ir.i32, element.source.shape), strict=True):
            ends = [index - at + end for at, end in limits if _moves(index, at)]
            is_below = any(self.proves(end <= extent) for end in (*ends, index + 1))
            if not (is_below and self.proves(index >= 0)):
                tests.append(read_bounds.is_within(index, extent))
        element = element.source[tuple(indices)]
        if not tests:
            return call(STRIDED, element, inside, fill)
        if self.on_host and not is_target:
            # The CPU reads a plain window in place, looking at its limits alone.
            return tirx.if_then_else(ir.all_of(tests), call(STRIDED, element, inside, fill), fill)
        row = tirx.Select(ir.all_of(tests), row, rows)
        return call(STRIDED, element, call(INSIDE, row, rows, column, columns), fill)


def _moves(value: Expr, position: Expr) -> bool:
    return isinstance(position, ir.Var) and ir.mentions(value, position)
