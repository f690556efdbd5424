"""Take a GPU function's workspace from CUDA's stream-ordered allocator.

TVM's own pool hands a block to the next call at once, though another stream or a captured graph may still
use it. An exported library can count only on TVM's runtime, which has no such allocator, so the host code
finds the driver's functions itself.
"""

from os import RTLD_LAZY
from typing import Any

import tvm
from tvm import tirx

from tvm_tile import ir
from tvm_tile.ir import Code, Expr, Stmt
from tvm_tile.toolchain.driver import DRIVER
from tvm_tile.toolchain.hooks import HAS_TILES

KEPT_BYTES = 64 * 2**20
"""By default the driver's pool gives all of its memory back at each synchronisation, which is slow."""

_CUDA, _RELEASE_THRESHOLD = 2, 4  # In DLDeviceType, and in CUmemPool_attribute.
_NULL = ir.cast("uint64", 0)
# TensorIR cannot call through a pointer.
_CALL_POINTER = """
define linkonce_odr i32 @tt_call_pointer(ptr %function, i64 %a, i64 %b, i64 %c) {
  %status = call i32 %function(i64 %a, i64 %b, i64 %c)
  ret i32 %status
}
"""


def order_by_stream(mod: Any) -> Any:
    """Replace the allocations and frees that `LowerTVMBuiltin` has made."""
    mod = mod.clone()
    for name, func in list(mod.functions_items()):
        if HAS_TILES in func.attrs and _calls(func.body, "tirx.TVMBackendAllocWorkspace"):
            body = ir.rewrite(ir.rewrite(func.body, tirx.DeclBuffer, _allocate), tirx.IfThenElse, _free)
            # Its statements declare what their successors use, so none may be left in a nested sequence.
            body = ir.rewrite(body, tirx.SeqStmt, ir.seq)
            mod[name] = func.with_body(
                tirx.AttrStmt(0, "pragma_import_llvm", tvm.ir.StringImm(_CALL_POINTER), body)
            )
    return mod


def _calls(node: Any, name: str) -> list[Expr]:
    """The calls of one of TVM's workspace functions for a GPU."""
    calls = (call for call in ir.collect(node, ir.Call) if ir.is_call(call, tvm.ir.Op.get(name)))
    return [call for call in calls if ir.constant(call.args[0]) == _CUDA]


def _allocate(declaration: Stmt) -> Stmt:
    for call in _calls(declaration.data, "tirx.TVMBackendAllocWorkspace"):
        device, size = call.args[1], call.args[2]
        set_address, address = ir.variable("address", _NULL)
        least = tirx.max(size, ir.cast("uint64", 1))  # TVM takes a null pointer for a failure.
        status = _driver("cuMemAllocAsync", tirx.address_of(address), least, _stream(device))
        return ir.seq(
            [_keep_memory(device), set_address],
            _check(status, "cuMemAllocAsync gave no workspace: the GPU is out of memory, or has faulted"),
            tirx.DeclBuffer(declaration.buffer, data=tirx.reinterpret(call.ty, address)),
        )
    return declaration


def _free(check: Stmt) -> Stmt:
    for call in _calls(check.condition, "tirx.TVMBackendFreeWorkspace"):
        status = _driver("cuMemFreeAsync", call.args[2], _stream(call.args[1]))
        return _check(status, "cuMemFreeAsync failed: the GPU has faulted")
    return check


def _check(call: Expr, message: str) -> Stmt:
    status = ir.Var("status", "int32")  # Bound first, so that the call is made even if assertions are off.
    kind, text = tvm.ir.StringImm("RuntimeError"), tvm.ir.StringImm(message)
    return ir.seq(tirx.Bind(status, call), tirx.AssertStmt(ir.cast("bool", status == 0), kind, [text]))


def _driver(name: str, *arguments: Expr) -> Expr:
    """A call of one of the driver's functions, which gives its status."""
    library = tirx.call_extern("handle", "dlopen", DRIVER, RTLD_LAZY)
    function = tirx.call_extern("handle", "dlsym", library, name)
    return tirx.call_extern("int32", "tt_call_pointer", function, *map(_word, (*arguments, 0)[:3]))


def _word(value: Expr) -> Expr:
    is_pointer = isinstance(getattr(value, "ty", None), tvm.ir.PointerType)
    return tirx.reinterpret("uint64", value) if is_pointer else ir.cast("uint64", value)


def _stream(device: Expr) -> Expr:
    return tirx.call_extern("handle", "TVMFFIEnvGetStream", _CUDA, device)


def _keep_memory(device: Expr) -> Code:
    """Raise the pool's release threshold to KEPT_BYTES, unless a graph is being captured."""
    set_pool, pool = ir.variable("pool", _NULL)
    set_kept, kept = ir.variable("kept", _NULL)
    set_capturing, capturing = ir.variable("capturing", 0)
    threshold = pool, _RELEASE_THRESHOLD, tirx.address_of(kept)
    raise_it = ir.assign(kept, KEPT_BYTES), _driver("cuMemPoolSetAttribute", *threshold)
    look = [
        _driver("cuDeviceGetMemPool", tirx.address_of(pool), device),
        _driver("cuMemPoolGetAttribute", *threshold),
        ir.when(kept < ir.cast("uint64", KEPT_BYTES), raise_it),
    ]
    ask = _driver("cuStreamIsCapturing", _stream(device), tirx.address_of(capturing))
    return set_pool, set_kept, set_capturing, ask, ir.when(capturing == 0, look)
