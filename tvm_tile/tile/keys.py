"""The typed attributes that give an op its meaning."""

from typing import Any, Literal, Protocol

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

StepKind = Literal["map", "copy", "store", "reduction", "scan", "product", "print"]
STEP: AttrKey[StepKind] = AttrKey("tt.step", StepKind)  # type: ignore[arg-type]
"""The kind of step that a primitive's block is. It is a map by default."""

TRUSTED = AttrKey("tt.trusted", bool)
"""The op's description, block or lowering stays inside its arrays, and its integers never overflow.

It then gets no guards, and its arithmetic is left as it is written."""
