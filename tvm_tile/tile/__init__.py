"""The tile primitives, from which kernels are written."""

from .keys import DESCRIBE, EXPAND, STEP, TRUSTED
from .loops import edge, grid, pipeline, scalar
from .reduce_range import ReduceRange
from .sources import Filled, Strided
from .tiles import BounceTile, Key, Query, RowWise, Staged, Tile, Value, reduce_rows

__all__ = [
    "DESCRIBE",
    "EXPAND",
    "STEP",
    "TRUSTED",
    "BounceTile",
    "Filled",
    "Key",
    "Query",
    "ReduceRange",
    "RowWise",
    "Staged",
    "Strided",
    "Tile",
    "Value",
    "edge",
    "grid",
    "pipeline",
    "reduce_rows",
    "scalar",
]
