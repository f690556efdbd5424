"""Share a kernel's blocks among the threads of TVM's pool.

A parallel loop gives each thread a fixed share. Blocks differ in length and cores in speed, so here each
thread runs one worker, which takes the next blocks from a counter until none is left.
"""

from collections.abc import Callable
from math import prod
from typing import Any

import tvm
from tvm import tirx

from tvm_tile import ir
from tvm_tile.ir import Code, Expr, Stmt

from .llvm import take, with_definitions
from .memory import Memory

WORKER = "tt.worker"
"""The attribute around the code that one thread runs. Its value says whether more threads are worthwhile."""
SMALL = 2**15
"""A kernel whose arrays have fewer elements is done before other threads could start."""
TURNS = 32
"""Each thread comes back to the counter about this often."""


def each_block(blocks: Expr, body: Callable[[Expr], Code], memory: Memory) -> Stmt:
    """Run `body(n)` for every block n."""
    counter, turn, threads = ir.Var("counter", "handle"), ir.Var("turn", "int32"), ir.Var("threads", "int32")
    declare_first, first = ir.variable("first", take(counter, turn))
    count = tirx.min(ir.i64(blocks) - first, ir.i64(turn))
    turns = ir.seq(
        ir.loop(count, lambda n: body(ir.i32(first) + n), "block"), ir.assign(first, take(counter, turn))
    )
    worker = ir.seq(memory.declared([declare_first, tirx.While(first < ir.i64(blocks), turns)]))

    elements = sum((prod(map(ir.i64, array.shape)) for array in memory.flat), ir.i64(0))
    is_shared = tirx.all(blocks > 1, elements >= SMALL)
    declare_taken, taken = ir.variable("taken", ir.i64(0))
    pool = tirx.call_intrin("int32", "tirx.tvm_call_packed", "runtime.NumThreads")
    return ir.seq(
        declare_taken,
        tirx.Bind(counter, tirx.reinterpret("handle", tirx.address_of(taken))),
        tirx.Bind(threads, tirx.if_then_else(is_shared, pool, 1)),
        tirx.Bind(turn, tirx.truncdiv(ir.i32(blocks), threads * TURNS) + 1),
        tirx.AttrStmt(0, WORKER, threads, worker),
    )


def _share_blocks(mod: Any, _: Any) -> Any:
    """`mod` with its kernel's worker as a function, which one thread calls or else all of them do."""
    ((name, host),) = mod.functions_items()
    functions: dict[Any, Any] = {}

    def outline(attr: Stmt) -> Stmt:
        if attr.attr_key != WORKER:
            return attr
        body = attr.body
        args = list(tirx.analysis.undefined_vars(body, []))
        params = [ir.Var(each.name, each.ty) for each in args]
        body = ir.substitute(body, dict(zip(args, params, strict=True)))
        worker = tirx.PrimFunc(params, with_definitions(body))
        symbol = tvm.ir.GlobalVar(f"{name.name_hint}_worker{len(functions)}")
        functions[symbol] = worker.with_attr(
            {"target": host.attrs["target"], "global_symbol": symbol.name_hint}
        )
        call = ir.Call(symbol, args, ret_ty="void")
        return ir.when(
            attr.value == 1, call, ir.loop(attr.value, lambda _: call, "thread", tirx.ForKind.PARALLEL)
        )

    functions[name] = host.with_body(ir.rewrite(host.body, tirx.AttrStmt, outline))
    return tvm.IRModule(functions)


share_blocks = tvm.transform.module_pass(_share_blocks, opt_level=0, name="tvm_tile.ShareBlocks")
