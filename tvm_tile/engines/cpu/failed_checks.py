"""How a kernel fails when a `tt.checked` does."""

from tvm import tirx

from tvm_tile import ir
from tvm_tile.engines.instructions import view
from tvm_tile.ir import Code, Expr, Stmt
from tvm_tile.ops import OpDef, arguments, call

_FAIL = OpDef("tt.fail", "Note that a check of a CPU kernel has failed.").option("message", str).op()


def failure(check: Expr) -> Code:
    """What a thread of the CPU does when a check fails. It then goes on."""
    return call(_FAIL, arguments(check).message)


def raising(code: Stmt) -> Stmt:
    """A CPU kernel, and then a ValueError for the first of its checks that failed."""
    notes = [each for each in ir.collect(code, ir.Call) if ir.is_call(each, _FAIL)]
    messages = list(dict.fromkeys(arguments(each).message for each in notes))
    if not messages:
        return code
    failed, pointer = ir.buffer("failed", (len(messages),), "int32"), ir.Var("failures", "handle")

    def note(stmt: Stmt) -> Stmt:
        if not ir.is_call(stmt.value, _FAIL):
            return stmt
        flags = ir.buffer("flags", (len(messages),), "int32", "global")
        return ir.seq(
            view(flags, pointer), ir.assign(flags[messages.index(arguments(stmt.value).message)], 1)
        )

    return ir.seq(
        tirx.AllocBuffer(failed),
        [ir.assign(failed[n], 0) for n in range(len(messages))],
        tirx.Bind(pointer, tirx.reinterpret("handle", tirx.address_of(failed[0]))),
        ir.rewrite(code, tirx.Evaluate, note),
        [ir.require(failed[n] == 0, message) for n, message in enumerate(messages)],
    )
