"""The pass."""

from collections.abc import Callable
from functools import partial, reduce
from typing import Any, Literal

import tvm
from tvm import relax

from tvm_tile.engines import choose
from tvm_tile.ir import Expr

from .channels_last import with_channels_last
from .constant_weights import ConstantWeights
from .dataflow import Graph, op_name, rebind
from .folding import with_constants_folded
from .kernel_call import Kernel
from .leftovers import Leftovers
from .match_attention import attention_kernel
from .match_conv import conv_kernel
from .match_matmul import matmul_kernel
from .match_rowwise import layer_norm_kernel, rms_norm_kernel, softmax_kernel
from .match_scan import cumsum_kernel
from .match_spelled_attention import spelled_attention_kernel
from .match_spelled_norm import spelled_norm_kernel
from .simplify import simplified
from .spelled_activations import spelled_activations
from .tensors import is_known

Finders = dict[str | None, Callable[..., Kernel | None]]
KERNELS: Finders = {
    "matmul": matmul_kernel,
    "nn.conv1d": conv_kernel,
    "nn.conv2d": conv_kernel,
    "nn.attention": attention_kernel,
    "nn.attention_bias": attention_kernel,
    "nn.softmax": softmax_kernel,
    "nn.rms_norm": rms_norm_kernel,
    "nn.layer_norm": layer_norm_kernel,
    "cumsum": cumsum_kernel,
    "rsqrt": spelled_norm_kernel,
    "sqrt": spelled_norm_kernel,
}
"""By Relax operator. Each gives None for a call that it does not take."""
_TAKEN = ("Codegen", "Composite")
"""A function with one of these attributes is already meant for another back end."""


def DispatchTileKernels(engine: str | None = None, precision: Literal["full", "tf32"] = "full") -> Any:
    """A pass that fuses a model's ops and sends them to tile kernels. Apply it before compiling.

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
        options = {"engine": engine, "precision": precision, "constants": constants}
        stages: list[Callable[[Graph], dict[Expr, Expr]]] = [
            spelled_activations,
            # A matmul's epilogue would take in the scale and the mask that attention needs.
            partial(_dispatch, builder, {"matmul": spelled_attention_kernel}, options),
            partial(_dispatch, builder, KERNELS, options),
            Leftovers(builder, precision).calls,
        ]
        for name, function in mod.functions_items():
            if isinstance(function, relax.Function) and not any(each in function.attrs for each in _TAKEN):
                function = with_channels_last(builder, simplified(function))
                function = simplified(with_constants_folded(function))
                builder.update_func(name, reduce(rebind, stages, function))
        return builder.get()

    return tvm.transform.module_pass(run, opt_level=0, name="tvm_tile.DispatchTileKernels")


def _dispatch(builder: Any, finders: Finders, options: dict[str, Any], graph: Graph) -> dict[Expr, Expr]:
    """The call for the last result of each kernel. The ops before that become unused."""
    calls = {}
    for var, value in graph.values.items():
        find = finders.get(op_name(value))
        if find and all(map(is_known, (var, *value.args))) and (kernel := find(graph, var, **options)):
            calls[kernel.result] = kernel.call(builder)
    return calls
