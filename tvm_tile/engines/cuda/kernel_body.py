"""Turn a pipeline's code into a CUDA kernel: its checks, its shared values and its launch sizes."""

import hashlib
import re

from tvm import tirx

from tvm_tile import ir
from tvm_tile.engines.instructions import THREAD, ptx
from tvm_tile.ir import Code, Expr, Stmt
from tvm_tile.ops import arguments
from tvm_tile.tile.checks import CHECKED
from tvm_tile.tile.sharing import LET, unfold

from .allocation import Memory
from .arithmetic import spell_out
from .device_functions import mark

_FAILURE = "__forceinline__ __device__ bool {0}() {{ {1} return true; }}\n"
_ASSERTION = '__assertfail("{}", "tvm_tile", 0, "", 1);'


def cuda_kernel(memory: Memory, block: Expr, blocks: Expr, threads: int, body: Code) -> Stmt:
    """Wrap a kernel's body in its launch sizes. `block` is the variable for blockIdx.x."""
    thread = ir.Var("thread", "int32")
    body = memory.in_bytes(_with_assertions(_without_lets(ir.seq(body))))
    cluster = memory.arrangement.cluster
    in_cluster = thread + block % cluster * threads if cluster > 1 else thread
    code = memory.arrays.flatten(
        ir.replace_calls(ir.seq(memory.declarations(), body), THREAD, lambda _: in_cluster)
    )
    stmt = spell_out(ir.seq(mark(), code))
    # Without this bound, ptxas spills a little to fit more blocks on an SM, and ignores setmaxnreg.
    stmt = tirx.AttrStmt(0, "tirx.launch_bounds_min_blocks_per_sm", ir.i32(1), stmt)
    if memory.shared_bytes:
        stmt = tirx.AttrStmt(0, "tirx.dyn_smem_bytes", ir.i32(memory.shared_bytes), stmt)
    extents = [(thread, "threadIdx.x", threads), (block, "blockIdx.x", blocks)]
    if memory.clustered or cluster > 1:
        extents.append((ir.Var("rank", "int32"), "clusterCtaIdx.x", max(2, cluster)))
    for var, tag, extent in extents:
        stmt = tirx.AttrStmt(
            tirx.IterVar(None, var, tirx.IterVar.ThreadIndex, tag), "thread_extent", ir.i32(extent), stmt
        )
    return stmt


def _without_lets(code: Stmt) -> Stmt:
    """Compute each value of a `tt.let` once, into a variable, ahead of the statement that holds it."""

    def hoist(stmt: Stmt) -> Stmt:
        before: list[Code] = []

        def keep(value: Expr) -> Expr:
            declaration, variable = ir.variable("value", value)
            before.append(declaration)
            if (dtype := ir.dtype_of(variable)).endswith(("int32", "int64")):
                # NVRTC's analysis of a chain of integers takes exponential time. ptxas drops the move.
                before.append(ptx(f"mov.b{dtype[-2:]}", variable, variable))
            return variable

        stmt = ir.replace_calls(stmt, LET, lambda let: unfold(let, keep))
        return ir.seq(before, stmt)

    if not any(ir.is_call(each, LET) for each in ir.collect(code, ir.Call)):
        return code
    kinds = tirx.BufferStore, tirx.Evaluate, tirx.DeclBuffer, tirx.Bind, tirx.IfThenElse, tirx.For
    return ir.rewrite(code, kinds, hoist)


def escaped(text: str) -> str:
    """`text` as it is written between quotes in C. TVM copies a string into the source as it is."""
    is_plain = re.compile(r"[\w %,:=.()\[\]]", re.ASCII).match
    return "".join(chr(x) if is_plain(chr(x)) else f"\\{x:03o}" for x in text.encode())


def _with_assertions(code: Stmt) -> Stmt:
    """CUDA code in which a failed check is a failed assertion, as PyTorch's checks of indices are."""

    def lower(check: Expr) -> Expr:
        statement = _ASSERTION.format(escaped(arguments(check).message))
        name = "tt_fail_" + hashlib.sha256(statement.encode()).hexdigest()[:8]
        fail = ir.builder.cuda.func_call(
            name, source_code=_FAILURE.format(name, statement), return_type="bool"
        )
        value, holds, *_ = check.args
        return tirx.if_then_else(holds, value, ir.cast(ir.dtype_of(value), ir.i32(fail)))

    return ir.replace_calls(code, CHECKED, lower)
