"""Refuse calls with side effects. Threads repeat, skip and reorder a kernel's values as they see fit."""

from typing import Any

import tvm

from tvm_tile import ir
from tvm_tile.ops import CallEffectKind, op_attr
from tvm_tile.ops.signature import SIGNATURE

_EFFECTS = CallEffectKind.UPDATE_STATE, CallEffectKind.EMBED_INFO, CallEffectKind.CONTROL_JUMP


def refuse_effects(value: Any) -> None:
    for call in ir.collect(value, ir.Call):
        is_op = isinstance(call.op, tvm.ir.Op)
        if is_op and op_attr.TCallEffectKind.get(call.op) not in _EFFECTS:
            continue
        if is_op and (meanings := _meanings(call)):
            refuse_effects(meanings)
            continue
        raise TypeError(
            f"{call.op.name if is_op else call.op.name_hint} may have a side effect, and a value in a tile "
            "kernel is computed any number of times. Write with tile.store(...); if the call has no effect, "
            "make it in an op whose TCallEffectKind is PURE"
        )


def _meanings(call: ir.Expr) -> list[ir.Expr]:
    """What a user's op is lowered to. It is opaque by default, so this says more than its kind does."""
    if SIGNATURE.get(call.op) is None:
        return []
    keys = op_attr.FLowerIntrinsic, op_attr.FLegalize
    rules = (key(target).get(call.op) for key in keys for target in ("default", "cuda", "llvm"))
    return [each for each in (rule(call) for rule in rules if rule) if not each.same_as(call)]
