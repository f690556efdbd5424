"""Run CPU kernels on PyTorch's threads.

Those spin for a while after each of its ops. A second pool would fight them for the cores, and they it.
TVM's own way to replace its pool would move every module that is loaded afterwards. So only our object code
is pointed at the launcher below, which is LLVM IR because TensorIR can neither take a function's address nor
call through a pointer, and no C compiler can be counted on.
"""

import ctypes
import sys
import tempfile
from functools import cache
from pathlib import Path
from typing import Any

import tvm

_TVM_SYMBOL = b"__TVMBackendParallelLaunch"
"""The pointer through which a module starts a parallel loop. It is set when the module is loaded."""
_OUR_SYMBOL = b"__tvm_tile_parallel_launch"
"""As long as TVM's, so that it can take its place in an object file."""

_SOURCE = """
@symbol = private constant [{symbol_size} x i8] c"{symbol}\\00"
declare i32 @TVMFFIEnvModRegisterContextSymbol(ptr, ptr)

; One thread's share. A job is the loop's function, its closure and its status.
define internal void @member(ptr %job) {{
  %fields = load {{ptr, ptr}}, ptr %job
  %task = extractvalue {{ptr, ptr}} %fields, 0
  %closure = extractvalue {{ptr, ptr}} %fields, 1
  %id = call i32 inttoptr (i64 {omp_get_thread_num} to ptr)()
  %count = call i32 inttoptr (i64 {omp_get_num_threads} to ptr)()
  %group = alloca {{ptr, i32}}
  %filled = insertvalue {{ptr, i32}} zeroinitializer, i32 %count, 1
  store {{ptr, i32}} %filled, ptr %group
  %result = call i32 %task(i32 %id, ptr %group, ptr %closure)
  %status = getelementptr {{ptr, ptr, i32}}, ptr %job, i32 0, i32 2
  %old = atomicrmw or ptr %status, i32 %result monotonic
  ret void
}}

define internal i32 @launch(ptr %task, ptr %closure, i32 %unused) {{
  %job = alloca {{ptr, ptr, i32}}
  %half = insertvalue {{ptr, ptr, i32}} zeroinitializer, ptr %task, 0
  %fields = insertvalue {{ptr, ptr, i32}} %half, ptr %closure, 1
  store {{ptr, ptr, i32}} %fields, ptr %job
  %threads = call i32 inttoptr (i64 {_ZN2at15get_num_threadsEv} to ptr)()
  call void inttoptr (i64 {GOMP_parallel} to ptr)(ptr @member, ptr %job, i32 %threads, i32 0)
  %status = getelementptr {{ptr, ptr, i32}}, ptr %job, i32 0, i32 2
  %result = load i32, ptr %status
  ret i32 %result
}}

define i32 @__tvm_ffi_install(ptr %handle, ptr %args, i32 %count, ptr %returned) {{
  %result = call i32 @TVMFFIEnvModRegisterContextSymbol(ptr @symbol, ptr @launch)
  ret i32 %result
}}
"""
# The last is at::get_num_threads(), which holds torch.set_num_threads for every calling thread.
_FUNCTIONS = ("GOMP_parallel", "omp_get_thread_num", "omp_get_num_threads", "_ZN2at15get_num_threadsEv")


def on_torch_threads(code: bytes) -> bytes:
    """Object code whose parallel loops run on PyTorch's OpenMP threads. Other modules keep TVM's pool."""
    _launcher()
    return code.replace(_TVM_SYMBOL, _OUR_SYMBOL)


@cache
def _launcher() -> Any:
    """Kept for good, since kernels point into it."""
    library = ctypes.CDLL(sys.modules["torch._C"].__file__)
    addresses = {name: ctypes.cast(library[name], ctypes.c_void_p).value for name in _FUNCTIONS}
    # An empty module names this machine's triple and data layout.
    empty = tvm.get_global_func("target.build.llvm")(tvm.IRModule(), tvm.target.Target("llvm"))
    head = "".join(line for line in empty.inspect_source("ll").splitlines(True) if line.startswith("target "))
    source = _SOURCE.format(symbol=_OUR_SYMBOL.decode(), symbol_size=len(_OUR_SYMBOL) + 1, **addresses)
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "launcher.ll")
        path.write_text(head + source)
        module = tvm.runtime.load_module(str(path))
    module["install"]()
    return module
