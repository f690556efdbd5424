"""Typed ops and tile primitives for Apache TVM."""

from . import _versions

_versions.check()

from . import patches, runtime, schedules, sim, toolchain
from .engines.cuda.public_intrinsics import mma_intrinsics, wmma_intrinsics
from .lowering import lower, schedule
from .ops import AttrKey, CallEffectKind, OpDef, op_attr
from .runtime.attention import attention, attention_backward, merge_attention
from .runtime.call.array_call import array_call
from .runtime.conv import conv
from .runtime.grouped import grouped_matmul
from .runtime.jit import jit
from .runtime.matmul import matmul
from .runtime.prepack import PrepackedWeights, prepack
from .runtime.quantize import QuantizedWeights, pack_weights, quantize
from .runtime.reduce import reduce
from .runtime.rows import layer_norm, rms_norm, softmax, topk
from .schedules.common.fields import option, reads, user_function, writes
from .schedules.common.views import View
from .schedules.common.whole_op import WholeOp
from .schedules.reduce.reductions import Reduction
from .sim import simulate
from .tensorizer import Tensorize, tensorize
from .tile import (
    DESCRIBE,
    EXPAND,
    STEP,
    TRUSTED,
    BounceTile,
    ColumnWise,
    Filled,
    Key,
    Query,
    ReduceRange,
    RowWise,
    Staged,
    Strided,
    Tile,
    Value,
    abs,
    ceil,
    cos,
    edge,
    erf,
    exp,
    exp2,
    floor,
    grid,
    log,
    log2,
    maximum,
    minimum,
    pipeline,
    reduce_columns,
    reduce_rows,
    rsqrt,
    scalar,
    scan,
    sigmoid,
    sin,
    sqrt,
    tanh,
    where,
)
from .toolchain.report import report
from .tuning import tune

__all__ = [
    "DESCRIBE",
    "EXPAND",
    "STEP",
    "TRUSTED",
    "AttrKey",
    "BounceTile",
    "CallEffectKind",
    "ColumnWise",
    "Filled",
    "Key",
    "OpDef",
    "PrepackedWeights",
    "QuantizedWeights",
    "Query",
    "ReduceRange",
    "Reduction",
    "RowWise",
    "Staged",
    "Strided",
    "Tensorize",
    "Tile",
    "Value",
    "View",
    "WholeOp",
    "abs",
    "array_call",
    "attention",
    "attention_backward",
    "ceil",
    "conv",
    "cos",
    "edge",
    "erf",
    "exp",
    "exp2",
    "floor",
    "grid",
    "grouped_matmul",
    "jit",
    "layer_norm",
    "log",
    "log2",
    "lower",
    "matmul",
    "maximum",
    "merge_attention",
    "minimum",
    "mma_intrinsics",
    "op_attr",
    "option",
    "pack_weights",
    "pipeline",
    "prepack",
    "quantize",
    "reads",
    "reduce",
    "reduce_columns",
    "reduce_rows",
    "report",
    "rms_norm",
    "rsqrt",
    "runtime",
    "scalar",
    "scan",
    "schedule",
    "schedules",
    "sigmoid",
    "sim",
    "simulate",
    "sin",
    "softmax",
    "sqrt",
    "tanh",
    "tensorize",
    "toolchain",
    "topk",
    "tune",
    "user_function",
    "where",
    "wmma_intrinsics",
    "writes",
]

patches.install()
