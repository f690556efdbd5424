"""Every change that this package makes to TVM or to the process, and every internal of TVM that it reads.

`install` makes those that apply from import on. A test holds docs/patches.md to this list, and another
compares a process before and after to find any change that the list lacks.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache

from . import lowering, process
from .lowering import call_tir
from .ops import call_stack, diagnostics
from .tile import script
from .toolchain import driver, hooks


@dataclass(frozen=True)
class Patch:
    name: str
    when: str
    reason: str
    module: str
    """Where its code is, inside this package."""
    changes: tuple[str, ...] = ()
    """Patterns for the attributes, registry entries and settings that it leaves changed."""
    install: Callable[[], None] | None = None


AT_IMPORT = "Import"

PATCHES = (
    Patch(
        name="Ops and `T.tt`",
        when=AT_IMPORT,
        reason="Each op registers itself, and its name in TVMScript",
        module="ops.script",
        changes=("op tt.*", "tvm.*script*.tt"),
    ),
    Patch(
        name="The error `Unsupported`",
        when=AT_IMPORT,
        reason="It keeps its type through C++",
        module="engines.engine",
        changes=("tvm_ffi.*.ERROR_* *Unsupported*",),
    ),
    Patch(
        name="The type `tvm_tile.Source`",
        when=AT_IMPORT,
        reason="A scheduled function keeps its source",
        module="lowering.edits",
        changes=("tvm_ffi.*._PY_CLASS_BY_MODULE tvm_tile.lowering.edits",),
    ),
    Patch(
        name="The `s_tir` pipeline",
        when=AT_IMPORT,
        reason="Plain `tvm.build` lowers tile kernels, and indexed `warp` memory",
        module="lowering.build",
        changes=("tvm.tirx.compilation_pipeline.PIPELINE_MAP s_tir",),
        install=lowering.install,
    ),
    Patch(
        name="Relax's `LegalizeOps`",
        when=AT_IMPORT,
        reason="It marks tile kernels, which Relax would fuse or schedule",
        module="lowering.call_tir",
        changes=("tvm.relax.transform._ffi_api.LegalizeOps",),
        install=call_tir.install,
    ),
    Patch(
        name="`tir_to_runtime`",
        when=AT_IMPORT,
        reason="TVM forgets a module's architecture and launch sizes, and compiles for GPU 0",
        module="toolchain.hooks",
        changes=("tvm.tirx.build.tir_to_runtime",),
        install=hooks.wrap_code_generator,
    ),
    Patch(
        name="`tvm_callback_cuda_compile`",
        when=AT_IMPORT,
        reason="NVIDIA's wheels replace a toolkit, for every CUDA kernel",
        module="toolchain.hooks",
        changes=("global function tvm_callback_cuda_compile",),
        install=hooks.replace_cuda_compiler,
    ),
    Patch(
        name="TVM's CUDA runtime",
        when=AT_IMPORT,
        reason="TVM does not find the wheels' `libcudart`",
        module="toolchain.driver",
        changes=("tvm.base._LOADED_LIBS tvm_runtime_cuda",),
        install=driver.load_runtime,
    ),
    Patch(
        name="TVMScript's syntax",
        when=AT_IMPORT,
        reason="Tiles update in place, slices are windows, and a kernel loops over Python lists",
        module="tile.script",
        changes=(
            "tvm.script.parser.core.dispatch.ParseVTable ('tirx', '*Assign')",
            "tvm.script.parser.core.dispatch.ParseVTable ('tirx', 'For')",
            "tvm.script.parser.core.dispatch.ParseVTable ('tirx', 'If')",
            "tvm.script.parser.core.dispatch.ParseVTable ('tirx', 'While')",
            "tvm.script.parser.core.evaluator._eval_op",
            "tvm.script.parser.core.parser.Parser.report_error",
            "tvm.tirx.script.parser.parser.bind_assign_value",
            "tvm.ir.expr.TensorRegion.*",
            "tvm.ir.expr.ExprWithOp.__[lg][te]__",
            "tvm.ir.expr.ExprWithOp.__and__",
            "tvm.ir.expr.ExprWithOp.__*or__",
        ),
        install=script.install,
    ),
    Patch(
        name="`T.prim_func`'s `inspect.stack`",
        when=AT_IMPORT,
        reason="It is slow",
        module="ops.call_stack",
        changes=("tvm.tirx.script.parser.entry.inspect",),
        install=call_stack.install,
    ),
    Patch(
        name="`sys.excepthook`",
        when=AT_IMPORT,
        reason="TVM's hook drops a parse error's message",
        module="ops.diagnostics",
        changes=("sys.excepthook",),
        install=diagnostics.show_uncaught_errors,
    ),
    Patch(
        name="Forks wait for compiles",
        when=AT_IMPORT,
        reason="A child would inherit LLVM's held locks",
        module="process",
        changes=("fork hook tvm_tile.process",),
        install=process.hold_forks,
    ),
    Patch(
        name="Ctrl-C waits, unless repeated",
        when="While compiling",
        reason="An interrupt inside a C++ callback can corrupt the heap",
        module="process",
        changes=("tvm_ffi.*.ERROR_* *KeyboardInterrupt*",),
    ),
    Patch(
        name="Expressions' `bool`, `hash`, `str` and comparisons",
        when="First kernel",
        reason="In a kernel, `if i == j` would silently drop a branch",
        module="tile.tracing",
        changes=(
            "tvm.*.ExprWithOp.__*__",
            "tvm.*.TensorRegion.__*__",
            "tvm.*.Var.__*__",
            "tvm.*qualOp.__bool__",
        ),
    ),
    Patch(
        name="Tensor intrinsics",
        when="First use",
        reason="Schedules find them by name",
        module="engines.intrinsics",
    ),
    Patch(
        name="TVM's thread pool",
        when="First CPU kernel",
        reason="TVM would pin half the cores, and hang a forked child",
        module="thread_pool",
        changes=(
            "environment TVM_NUM_THREADS",
            "environment TVM_BIND_THREADS",
            "fork hook tvm_tile.thread_pool",
        ),
    ),
    Patch(
        name="A renamed symbol in object code",
        when="CPU calls on torch tensors",
        reason="Kernels borrow PyTorch's threads; TVM's own setting would move every module",
        module="runtime.openmp",
    ),
    Patch(
        name="Host code calls `dlsym`",
        when="GPU workspace",
        reason="TVM's allocator ignores streams",
        module="lowering.workspace",
    ),
    Patch(
        name="TVM's serialised modules",
        when="Export, simulation",
        reason="Only these bytes show kernels' signatures, or take machine code without a driver",
        module="toolchain.serialised",
    ),
    Patch(
        name="A copy of the host code",
        when="Simulation",
        reason="Its calls of TVM's runtime go to the simulator",
        module="sim.host",
    ),
    Patch(
        name="`torch.ops.tvm_tile`",
        when="`import tvm_tile.torch`",
        reason="PyTorch traces only registered ops",
        module="torch",
    ),
    Patch(
        name="Transformers' choice of attention",
        when="`register()`",
        reason="Some models look the name up in their own tables",
        module="transformers",
    ),
)


@cache
def install() -> None:
    for patch in PATCHES:
        if patch.install:
            patch.install()
