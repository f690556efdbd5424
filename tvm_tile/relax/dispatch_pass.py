"""The pass."""

from collections.abc import Callable
from functools import partial
from typing import Any, Literal

import tvm
from tvm import relax

from tvm_tile import ir
from tvm_tile.engines import choose

from .channels_last import with_channels_last
from .constant_weights import ConstantWeights
from .dataflow import Graph, op_name
from .kernel_call import Kernel
from .match_attention import attention_kernel
from .match_conv import conv_kernel
from .match_matmul import matmul_kernel
from .match_rowwise import layer_norm_kernel, rms_norm_kernel, softmax_kernel
from .match_spelled_norm import spelled_norm_kernel
from .tensors import is_known

KERNELS: dict[str | None, Callable[..., Kernel | None]] = {
    "matmul": matmul_kernel,
    "nn.conv1d": conv_kernel,
    "nn.conv2d": conv_kernel,
    "nn.attention": attention_kernel,
    "nn.attention_bias": attention_kernel,
    "nn.softmax": softmax_kernel,
    "nn.rms_norm": rms_norm_kernel,
    "nn.layer_norm": layer_norm_kernel,
    "rsqrt": spelled_norm_kernel,
}
"""By Relax operator. Each gives None for a call that is left to TVM."""
_TAKEN = ("Codegen", "Composite")
"""A function with one of these attributes is already meant for another back end."""


def DispatchTileKernels(engine: str | None = None, precision: Literal["full", "tf32"] = "full") -> Any:
    """A pass that sends matmul, attention, softmax and the norms to tile kernels. Apply it before compiling.

    `engine` is that of the matmuls and of attention, and `precision` that of float32 matmuls. With
    `engine="cpu"`, or under a CPU's `with target:`, constant weights are prepacked.
    """
    choose(engine, lambda _: None)
    if precision not in ("full", "tf32"):
        raise ValueError(f"precision must be 'full' or 'tf32', not {precision!r}")

    def run(mod: Any, _: Any) -> Any:
        mod = relax.transform.ConvertToDataflow(min_size=1)(mod)
        builder = relax.BlockBuilder(mod)
        target = tvm.target.Target.current(allow_none=True)
        is_for_cpu = engine == "cpu" or (engine is None and target is not None and target.kind.name == "llvm")
        constants = ConstantWeights() if is_for_cpu else None
        dispatch = partial(
            _dispatch, builder, {"engine": engine, "precision": precision, "constants": constants}
        )
        for name, function in mod.functions_items():
            if isinstance(function, relax.Function) and not any(each in function.attrs for each in _TAKEN):
                function = ir.rewrite(with_channels_last(builder, function), relax.DataflowBlock, dispatch)
                builder.update_func(name, relax.analysis.remove_all_unused(function))
        return builder.get()

    return tvm.transform.module_pass(run, opt_level=0, name="tvm_tile.DispatchTileKernels")


def _dispatch(builder: Any, options: dict[str, Any], block: Any) -> Any:
    """The block with the last result of each kernel bound to its call. The ops before that become unused."""
    graph, calls = Graph(block), {}
    for var, value in graph.values.items():
        find = KERNELS.get(op_name(value))
        if find and all(map(is_known, (var, *value.args))) and (kernel := find(graph, var, **options)):
            calls[kernel.result] = relax.VarBinding(kernel.result, kernel.call(builder))
    return relax.DataflowBlock([calls.get(each.var, each) for each in block.bindings])
