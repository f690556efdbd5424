"""The typed attributes that give an op its meaning."""

from typing import Any, Protocol

from tvm_tile.ir import Stmt
from tvm_tile.ops import Arguments, AttrKey


class Expand(Protocol):
    """Gives the TensorIR blocks that a call of a tile primitive means, on any target."""

    def __call__(self, args: Arguments, /) -> Stmt: ...


class Describe(Protocol):
    """Writes a call out in tile primitives, for a `tvm.target.Target`."""

    def __call__(self, args: Arguments, target: Any, /) -> None: ...


EXPAND = AttrKey("tt.expand", Expand)
DESCRIBE = AttrKey("tt.describe", Describe)
