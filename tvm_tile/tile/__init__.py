"""The tile primitives, from which kernels are written."""

from .functions import (
    abs,
    ceil,
    cos,
    erf,
    exp,
    exp2,
    floor,
    log,
    log2,
    maximum,
    minimum,
    rsqrt,
    sigmoid,
    sin,
    sqrt,
    tanh,
    where,
)
from .keys import DESCRIBE, EXPAND, STEP, TRUSTED
from .loops import edge, grid, pipeline, scalar
from .reduce_range import ReduceRange
from .reductions import reduce_columns, reduce_rows
from .scans import scan
from .sources import Filled, Strided
from .tiles import (
    BounceTile,
    ColumnWise,
    Key,
    Query,
    RowWise,
    Staged,
    Tile,
    Value,
)

__all__ = [
    "DESCRIBE",
    "EXPAND",
    "STEP",
    "TRUSTED",
    "BounceTile",
    "ColumnWise",
    "Filled",
    "Key",
    "Query",
    "ReduceRange",
    "RowWise",
    "Staged",
    "Strided",
    "Tile",
    "Value",
    "abs",
    "ceil",
    "cos",
    "edge",
    "erf",
    "exp",
    "exp2",
    "floor",
    "grid",
    "log",
    "log2",
    "maximum",
    "minimum",
    "pipeline",
    "reduce_columns",
    "reduce_rows",
    "rsqrt",
    "scalar",
    "scan",
    "sigmoid",
    "sin",
    "sqrt",
    "tanh",
    "where",
]
