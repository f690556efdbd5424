"""Rewrite a kernel's `while`, `break` and `continue` as the loops and branches that every stage knows.

A jump sets a scalar, which the rest of the iteration tests. One real jump is left: a loop's whole body may be
`if condition: ... else: break`. There no copy or product is under way, so no engine has anything to undo.
"""

import tvm
from tvm import tirx

from tvm_tile import ir
from tvm_tile.ir import Code, Expr, Stmt

BREAK, CONTINUE = map(tvm.ir.Op.get, ("tirx.break_loop", "tirx.continue_loop"))
ENDLESS = "tt.endless"
"""The annotation of a loop that only its `break` ends. Its bounds and its variable mean nothing."""
_GOING, _CONTINUED, _BROKEN = range(3)


def leave() -> Stmt:
    return tirx.Evaluate(ir.Call(BREAK, [], ret_ty="void"))


def without_jumps(body: Stmt) -> Stmt:
    """The body of a kernel's grid. A `continue` there ends the block."""
    body = ir.rewrite(body, (tirx.For, tirx.While), _rewrite_loop)
    if _jumps(body, BREAK):
        raise ValueError("the blocks of tt.grid are independent, so it has no break; continue ends one block")
    if not _jumps(body, CONTINUE):
        return body
    declaration, state = ir.variable("jumped", _GOING)
    return ir.seq(declaration, _guarded(body, state))


def _rewrite_loop(loop: Stmt) -> Stmt:
    is_while = isinstance(loop, tirx.While)
    conditions = [loop.condition] if is_while else []
    declaration, body = None, loop.body
    if _jumps(body, BREAK, CONTINUE):
        declaration, state = ir.variable("jumped", _GOING)
        if _jumps(body, BREAK):
            conditions.insert(0, state != _BROKEN)
        body = ir.seq(ir.assign(state, _GOING), _guarded(body, state))
    elif not is_while:
        return loop
    if len(conditions) == 2:  # After a break, the loop's own test must not be made.
        conditions = [tirx.if_then_else(*conditions, False)]
    for condition in conditions:
        body = tirx.IfThenElse(ir.cast("bool", condition), body, leave())
    if is_while:
        return ir.seq(declaration, ir.loop(2**31 - 1, lambda _: body, "turn", annotations={ENDLESS: 1}))
    rest = body, loop.thread_binding, loop.annotations, loop.step
    return ir.seq(declaration, tirx.For(loop.loop_var, loop.min, loop.extent, loop.kind, *rest))


def _jumps(code: Code, *ops: Expr) -> bool:
    """Whether `code` holds one of these jumps, outside any loop of its own."""
    for stmt in ir.statements(code):
        if any(ir.is_call_of(stmt, op) for op in ops):
            return True
        if isinstance(stmt, tirx.IfThenElse) and _jumps([stmt.then_case, stmt.else_case], *ops):
            return True
    return False


def _guarded(code: Code, state: Expr) -> Code:
    """`code`, in which a jump sets `state` and all that may follow one tests it."""
    stmts = ir.statements(code)
    first = next((n for n, stmt in enumerate(stmts) if _jumps(stmt, BREAK, CONTINUE)), None)
    if first is None:
        return stmts
    before, stmt, after = stmts[:first], stmts[first], stmts[first + 1 :]
    if not isinstance(stmt, tirx.IfThenElse):
        return before, ir.assign(state, _BROKEN if ir.is_call_of(stmt, BREAK) else _CONTINUED)
    branch = ir.when(stmt.condition, _guarded(stmt.then_case, state), _guarded(stmt.else_case, state))
    return before, branch, ir.when(state == _GOING, _guarded(after, state)) if after else None
