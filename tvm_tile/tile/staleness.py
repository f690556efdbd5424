"""Refuse a formula whose tiles or arrays change between where it is written and where it is used.

A formula reads them where it is used, as a function does. Its text would suggest their earlier values.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import partial
from typing import Any

import tvm
from tvm import tirx
from tvm.tirx.script.builder.frame import ForFrame, WhileFrame

from tvm_tile import ir
from tvm_tile.ir import Buffer, Stmt
from tvm_tile.ops import arguments

from .keys import EXPAND


def _open_frames() -> list[Any]:
    frames = ir.IRBuilder.current().frames if ir.IRBuilder.is_in_scope() else ()
    return [frame for frame in frames if hasattr(frame, "stmts")]


@dataclass(frozen=True)
class Reading:
    """Some buffers, and the point of the function being built at which they were named."""

    buffers: frozenset[Buffer]
    lengths: dict[Any, int]
    """How many statements each open scope had then."""

    @staticmethod
    def now(buffers: Iterable[Buffer]) -> "Reading":
        return Reading(frozenset(buffers), {frame: len(frame.stmts) for frame in _open_frames()})

    def check(self) -> None:
        """The buffers are read here."""
        for frame in _open_frames() if self.buffers else ():
            self._check_statements(frame)
            if frame not in self.lengths and isinstance(frame, ForFrame | WhileFrame):
                # The rest of a loop comes before its next iteration.
                frame.add_callback(partial(self._check_statements, frame))

    def _check_statements(self, frame: Any) -> None:
        since = list(frame.stmts)[self.lengths.get(frame, 0) :]
        for buffer in self.buffers & _written(since):
            raise ValueError(
                f"{buffer.name!r} changes between a formula that reads it and a use of that formula; "
                "keep the formula's value in a tile, as in tt.Tile(...) or tt.RowWise(...)"
            )


def _written(code: list[Stmt]) -> set[Buffer]:
    blocks = []
    for call in (stmt.value for stmt in ir.collect(code, tirx.Evaluate)):
        is_op = isinstance(call, ir.Call) and isinstance(call.op, tvm.ir.Op)
        expand = EXPAND.get(call.op) if is_op else None
        if expand is not None:
            blocks.append(expand(arguments(call)))
    return {store.buffer for store in ir.collect([code, blocks], tirx.BufferStore)}
