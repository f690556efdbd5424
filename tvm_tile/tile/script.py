"""What TVMScript's own syntax means in a tile kernel. Code that involves no tile is left alone."""

import ast
import operator
from collections.abc import Callable, Iterable
from functools import cache
from typing import Any

import tvm
from tvm import tirx
from tvm.script.parser._core import Parser, dispatch, doc
from tvm.script.parser.core import evaluator
from tvm.tirx.script.builder.frame import ForFrame
from tvm.tirx.script.parser import parser as tirx_parser

from tvm_tile import ir

from .formulas import BINARY, Elementwise, Formula, not_an_element
from .sources import as_window
from .tiles import AnyTile
from .tracing import in_kernel, is_tracing
from .values import as_now

_IN_PLACE: dict[type, Callable[[Any, Any], Any]] = {
    ast.Add: operator.iadd,
    ast.Sub: operator.isub,
    ast.Mult: operator.imul,
    ast.Div: operator.itruediv,
}
_COMPARISONS = "lt", "le", "gt", "ge"
_NO_TRUTH = "a tile is neither true nor false: use tt.where, &, | and ~, or test a scalar"


@cache
def install() -> None:
    _chain("Assign", _assign)
    _chain("AugAssign", _update)
    _chain("For", _loop)
    _chain("If", _test)
    _chain("While", _test)
    _leave_operators_to_tiles()
    _let_slices_have_names()
    _let_slices_be_windows()
    _explain_slices_as_arguments()
    for name in (*_COMPARISONS, "and", "or", "xor"):
        _defer_to_tiles(f"__{name}__")


def _chain(kind: str, visit: Callable[[Any, Any, Any], None]) -> None:
    stock = dispatch.get("tirx", kind)
    dispatch.register("tirx", kind)(lambda parser, node: visit(parser, node, stock))


def _assign(parser: Any, node: Any, stock: Any) -> None:
    value = doc.from_doc(node.value)
    read = {each.id for each in ast.walk(value) if isinstance(each, ast.Name)}
    for target in map(doc.from_doc, node.targets):
        for part in target.elts if isinstance(target, ast.Tuple | ast.List) else [target]:
            # In an inner scope, the name would mean a new tile that ends with that scope.
            is_fresh = (
                isinstance(part, ast.Name)
                and part.id not in read
                and parser.var_table.contains_in_current_frame(part.id)
            )
            if not is_fresh:
                _refuse_change(parser, part)
        is_store = isinstance(target, ast.Subscript) and tirx.is_buffer_var(_named(parser, target.value))
        if is_store and isinstance(value, ast.Name) and isinstance(_named(parser, value), AnyTile):
            raise TypeError(f"{value.id} is a tile: write it with {value.id}.store({ast.unparse(target)})")
    stock(parser, node)


def _update(parser: Any, node: Any, stock: Any) -> None:
    """`tile += x` is `tile.load(tile + x)`."""
    target, update = doc.from_doc(node.target), _IN_PLACE.get(type(doc.from_doc(node.op)))
    tile = _named(parser, target)
    if update is not None and isinstance(tile, AnyTile):
        update(tile, parser.eval_expr(node.value))
    else:
        _refuse_change(parser, target)
        stock(parser, node)


def _loop(parser: Any, node: Any, stock: Any) -> None:
    """In a kernel, a loop over Python's values, such as a list of tiles, is written out once for each."""
    is_range = isinstance(node.iter, doc.Call) and getattr(node.iter.func, "id", None) == "range"
    if is_range or not in_kernel():
        stock(parser, node)
        return
    items = parser.eval_expr(node.iter)
    if isinstance(items, ForFrame):
        with parser.var_table.with_frame(), items as variables:
            parser.eval_assign(node.target, variables, tirx_parser.bind_for_value)
            parser.visit_body(node.body)
        return
    if not isinstance(items, Iterable) or isinstance(items, tvm.ir.Expr):
        raise TypeError(
            f"a loop takes a range, tt.pipeline(...) or a Python list, not {type(items).__name__}"
        )
    if node.orelse or any(map(_jumps, doc.from_doc(node).body)):
        raise TypeError("a loop over a Python list is written out, so it has no break, continue or else")
    for item in items:
        with parser.var_table.with_frame():
            parser.eval_assign(node.target, item, lambda _parser, _node, _name, value: value)
            parser.visit_body(node.body)


def _test(parser: Any, node: Any, stock: Any) -> None:
    """TVMScript refuses any test that is no scalar. The likeliest, `if s` and `if s > 0`, get advice."""
    test = doc.from_doc(node.test)
    is_order = isinstance(test, ast.Compare) and isinstance(test.ops[0], ast.Lt | ast.LtE | ast.Gt | ast.GtE)
    for operand in [test.left, *test.comparators] if is_order else [test]:
        if isinstance(operand, ast.Name) and isinstance(_named(parser, operand), Elementwise):
            raise TypeError(_NO_TRUTH)
    stock(parser, node)


def _jumps(node: ast.AST) -> bool:
    """Whether a statement holds a jump out of the loop around it."""
    if isinstance(node, ast.For | ast.While):
        return False
    return isinstance(node, ast.Break | ast.Continue) or any(map(_jumps, ast.iter_child_nodes(node)))


def _named(parser: Any, target: Any) -> Any:
    """What a name stands for, or an item of a list that it stands for."""
    if isinstance(target, ast.Subscript) and isinstance(_named(parser, target.value), list | tuple):
        item = ast.Subscript(target.value, target.slice, ast.Load())
        return parser.eval_expr(doc.to_doc(ast.copy_location(item, target)))
    return parser.var_table.get().get(target.id) if isinstance(target, ast.Name) else None


def _refuse_change(parser: Any, target: Any) -> None:
    for part in [target, target.value] if isinstance(target, ast.Subscript) else [target]:
        name, value = ast.unparse(part), _named(parser, part)
        if isinstance(value, AnyTile):
            raise TypeError(f"{name} is a tile: change it with {name}.load(...) or {name}.add_product(...)")
        if isinstance(value, Formula):
            raise TypeError(
                f"{name} is a formula, which cannot change: make it a tile, and use {name}.load(...)"
            )


def _leave_operators_to_tiles() -> None:
    """TVMScript would take over an operator that has a scalar on either side."""
    stock = evaluator._eval_op

    def evaluate(op: Any, values: list[Any]) -> Any:
        if (
            any(isinstance(value, tvm.ir.TensorRegion) for value in values)
            and in_kernel()
            and not is_tracing()
        ):
            values = [as_window(value) for value in values]
        if not any(isinstance(value, Elementwise) for value in values):
            return stock(op, values)
        if isinstance(op, doc.And | doc.Or | doc.Not):
            raise TypeError(_NO_TRUTH)
        if isinstance(op, doc.Eq | doc.NotEq) and not isinstance(values[0], Elementwise):
            values = values[::-1]
        return evaluator.DEFAULT_OP[type(op)](*values)

    evaluator._eval_op = evaluate


def _let_slices_have_names() -> None:
    """`rows = slice(x * 64, x * 64 + 64)`. Like a window, a named slice keeps the start that it has now."""
    stock = tirx_parser.bind_assign_value

    def bind(parser: Any, node: Any, name: str, value: Any, *rest: Any, **options: Any) -> Any:
        if isinstance(value, slice) and in_kernel():
            length = (
                None if value.start is None or value.stop is None else ir.constant(value.stop - value.start)
            )
            start, stop = as_now([value.start, value.stop if length is None else None])
            return slice(start, stop if length is None else start + length, value.step)
        if isinstance(value, tvm.ir.TensorRegion) and in_kernel():
            starts = as_now([span.min for span in value.region])
            lengths = [ir.simplify(span.extent) for span in value.region]
            return tirx.BufferRegion(value.source, list(map(tvm.ir.Range.from_min_extent, starts, lengths)))
        return stock(parser, node, name, value, *rest, **options)

    tirx_parser.bind_assign_value = bind


def _let_slices_be_windows() -> None:
    """A slice of a buffer has no operators of its own. In a kernel it takes a window's."""

    def forward(method: str) -> Callable[..., Any]:
        def apply(*operands: Any) -> Any:
            if not in_kernel() or is_tracing():
                return NotImplemented
            return getattr(Elementwise, method)(*map(as_window, operands))

        return apply

    for name in (*BINARY, *(f"r{name}" for name in BINARY), *_COMPARISONS, "neg", "invert"):
        setattr(tvm.ir.TensorRegion, f"__{name}__", forward(f"__{name}__"))
    tvm.ir.TensorRegion.T = property(lambda region: as_window(region).T)
    tvm.ir.TensorRegion.astype = lambda region, dtype: as_window(region).astype(dtype)


def _explain_slices_as_arguments() -> None:
    """`T.sqrt(X[a:b])` gets the advice that a tile would. TVM only names the type that it did not expect."""
    stock = Parser.report_error

    def report(parser: Any, node: Any, error: Any) -> Any:
        if isinstance(error, TypeError) and "got `ir.TensorRegion`" in str(error) and in_kernel():
            error = not_an_element("slice")
        return stock(parser, node, error)

    Parser.report_error = report


def _defer_to_tiles(method: str) -> None:
    """`limit < tile` is the tile's to answer, as TVM already lets `scale * tile` be."""
    stock = getattr(tvm.ir.ExprWithOp, method)

    def apply(scalar: Any, other: Any) -> Any:
        return NotImplemented if isinstance(other, Elementwise) else stock(scalar, other)

    setattr(tvm.ir.ExprWithOp, method, apply)
