"""The sizes of one attention, as ints where they are known, and the rules that its arrays must keep."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from numbers import Integral
from typing import Any

from tvm import tirx

from tvm_tile import ir
from tvm_tile.ir import Expr
from tvm_tile.schedules.common import operands as op
from tvm_tile.schedules.common import user_functions
from tvm_tile.schedules.common.devices import size_or
from tvm_tile.schedules.common.plans import MANY

from .plan import MAX_DIMS, USUAL_DIM, AttentionPlan, dim_rule

HEADER = 2
"""A list of a block map starts with its counts of whole and of partial blocks."""
MAX_LENGTH = 2**31 - 2**16
SCALES = ("k_scale", "v_scale")
Window = tuple[int | None, int | None]

_RANKS = {
    **dict.fromkeys("QKVO", (4, "[batch, heads, length, dim]")),
    "sinks": (1, "[heads]"),
    "kv_lengths": (1, "[batch]"),
    **dict.fromkeys(("q_offsets", "kv_offsets"), (1, "[batch + 1]")),
    "page_table": (2, "[batch, pages]"),
}


def _at_least_one(size: Expr) -> Expr:
    return max(size, 1) if isinstance(size, int) else tirx.max(size, 1)


def _least(a: Expr, b: Expr) -> Expr:
    return min(a, b) if isinstance(a, int) and isinstance(b, int) else tirx.min(ir.i32(a), ir.i32(b))


def _is_side(side: Any) -> bool:
    return side is None or (isinstance(side, Integral) and not isinstance(side, bool) and int(side) >= 0)


@dataclass(frozen=True)
class Sizes:
    shapes: Mapping[str, Sequence[Expr]]
    """The shape of each array that is given, by the op's name for it."""
    causal: bool | str
    window: Window | None

    def __post_init__(self) -> None:
        for name, (rank, layout) in _RANKS.items():
            if name in self and len(self.shapes[name]) != rank:
                raise ValueError(f"{name} must be {layout}, not of shape {op.show(self.shapes[name])}")
        for one, other in ("kv_offsets", "page_table"), ("mask", "q_offsets"), ("mask", "kv_offsets"):
            if one in self and other in self:
                hint = "; use mask_mod" if one == "mask" else ""
                raise ValueError(f"{one} cannot be used with {other}{hint}")
        sides = (None, None) if self.window is None else self.window
        if not (isinstance(sides, tuple | list) and len(sides) == 2 and all(map(_is_side, sides))):
            raise ValueError(
                f"window must be (left, right), each a count of keys or None for no limit, not {self.window}"
            )

    def __contains__(self, name: str) -> bool:
        return name in self.shapes

    @property
    def batch(self) -> Expr:
        """How many sequences there are."""
        return self.shapes["q_offsets"][0] - 1 if "q_offsets" in self else self.shapes["Q"][0]

    @property
    def heads(self) -> Expr:
        return self.shapes["Q"][1]

    @property
    def kv_heads(self) -> Expr:
        return self.shapes["K"][1]

    @property
    def group(self) -> Expr:
        return self.heads // _at_least_one(self.kv_heads)

    @property
    def queries(self) -> Expr:
        """The most that a sequence can have."""
        return self.shapes["Q"][2]

    @property
    def keys(self) -> Expr:
        """The most that a sequence can have."""
        return self.shapes["K"][2] * (self.shapes["page_table"][1] if "page_table" in self else 1)

    @property
    def extents(self) -> tuple[Expr, ...]:
        """How many values b, h, i and j can take."""
        return self.batch, self.heads, self.queries, self.keys

    @property
    def dims(self) -> tuple[int, int]:
        """At least the head dims of K and of V."""
        return size_or(self.shapes["K"][3], USUAL_DIM), size_or(self.shapes["V"][3], USUAL_DIM)

    @property
    def reach(self) -> Window:
        """How many keys a query keeps before its own position, and after it."""
        left, right = (
            None if each is None or each >= MAX_LENGTH else int(each) for each in self.window or (None, None)
        )
        return left, 0 if self.causal else right

    @property
    def span(self) -> int | None:
        """The most keys that a query keeps, if a window limits them."""
        left, right = self.reach
        return None if left is None or right is None else left + right + 1

    def mean(self, length: Expr, offsets: str) -> Expr:
        """A sequence's share of `length`, if the sequences are packed by `offsets`."""
        return op.ceildiv(length, _at_least_one(self.batch)) if offsets in self else length

    def problem(self, score_mod: Expr, mask_mod: Expr, mask_dtype: str | None) -> dict[str, Any]:
        """The arguments of `plan_attention` that follow from the sizes and these traced functions."""
        has_lengths = any(name in self for name in ("kv_lengths", "q_offsets", "kv_offsets"))
        ragged = has_lengths or mask_mod is not None
        looks_up = user_functions.looks_up(score_mod, 4)
        indexed = looks_up or user_functions.looks_up(mask_mod, 3) or "mask" in self
        page = size_or(self.shapes["K"][2], 1) if "page_table" in self else 0
        mask_bytes = 0 if mask_dtype is None else ir.itemsize(mask_dtype)
        if mask_bytes and size_or([1, *self.shapes["mask"]][-1], 1) * mask_bytes % 16:
            mask_bytes = 0
        return {
            "dims": self.dims,
            "kv_heads": size_or(self.batch * self.kv_heads, 1024),
            "group": size_or(self.group, 1),
            "queries": size_or(self.mean(self.queries, "q_offsets"), MANY),
            "keys": size_or(self.mean(self.keys, "kv_offsets"), MANY),
            "causal": bool(self.causal),
            "span": self.span,
            "ragged": ragged,
            "indexed": indexed,
            "looks_up": looks_up,
            "page": page,
            "plain": not (ragged or indexed or page) and score_mod is None and self.reach[0] is None,
            "mask_bytes": mask_bytes,
        }

    def grid(self, plan: AttentionPlan) -> tuple[Expr, Expr, Expr]:
        """Q's entries, the heads or groups of heads of each, and the tiles of each of those."""
        rows = self.queries * (self.group if plan.packed else 1)
        # Each sequence may end in a part of a tile, and so may the rows before the first and after the last.
        each = plan.tile_rows
        tiles = rows // each + self.batch + 2 if "q_offsets" in self else op.ceildiv(rows, each)
        return self.shapes["Q"][0], _least(self.kv_heads, self.heads) if plan.packed else self.heads, tiles

    def steps(self, plan: AttentionPlan, keys: Expr) -> Expr:
        """The most blocks of keys that a tile can need, among this many keys."""
        steps = op.ceildiv(keys, plan.keys)
        if self.span is None:
            return steps
        return _least(steps, op.ceildiv(self.span + plan.tile_rows, plan.keys) + 1)

    def map_shape(self, plan: AttentionPlan, mask_mod: Expr) -> list[Expr]:
        """The block map's. It is shared by the batch and by the heads, unless their masks can differ."""
        entries, lines, tiles = self.grid(plan)
        mask = [1, 1, 1, 1, *self.shapes.get("mask", ())][-4:]
        if not (user_functions.reads_argument(mask_mod, 0) or "kv_lengths" in self or "kv_offsets" in self):
            entries = _least(entries, mask[0])
        if not user_functions.reads_argument(mask_mod, 1):
            lines = _least(lines, mask[1])
        return [entries, lines, tiles, HEADER + op.ceildiv(self.keys, plan.keys)]

    def rules(self) -> list[op.Rule]:
        shapes, batch = self.shapes, self.batch
        q, k, v, out = (shapes[name] for name in "QKVO")
        rules = [
            (op.equal(k[3:], q[3:]), "K must have Q's dim"),
            (op.equal(v[:3], k[:3]), "V must have K's batch, heads and length"),
            (op.equal([self.group * self.kv_heads], [self.heads]), "Q's heads must be a multiple of K's"),
            (op.equal(out, [*q[:3], v[3]]), "O must have Q's batch, heads and length, and V's dim"),
            dim_rule("K", k[3], MAX_DIMS[0]),
            dim_rule("V", v[3], MAX_DIMS[1]),
        ]
        if "q_offsets" in self:
            rules += [
                (op.equal(q[:1], [1]), "with q_offsets, Q must be [1, heads, total length, dim]"),
                (ir.i32(batch) >= 0, "q_offsets must not be empty"),
                (ir.i64(q[2]) * ir.i64(self.group) <= MAX_LENGTH, "Q has too many rows for q_offsets"),
            ]
        if "kv_offsets" in self:
            rules.append((op.equal(k[:1], [1]), "with kv_offsets, K must be [1, heads, total length, dim]"))
        elif "page_table" in self:
            table = shapes["page_table"]
            rules += [
                (op.equal(table[:1], [batch]), "page_table must have a row for each sequence"),
                (ir.i64(table[1]) * ir.i64(k[2]) <= MAX_LENGTH, f"a sequence has at most {MAX_LENGTH} keys"),
            ]
        else:
            rules.append((op.equal(k[:1], [batch]), "K must have Q's batch"))
        if "mask" in self:
            fits = op.broadcasts(shapes["mask"], [*q[:3], self.keys])
            rules.append((fits, "mask must broadcast to [batch, heads, Lq, Lk]"))
        for name in SCALES:
            if name in self:
                rules.append(
                    (op.broadcasts(shapes[name], k[:3]), f"{name} must broadcast to K's first three axes")
                )
        for name, shape, wanted in (
            ("lse", q[:3], "Q's batch, heads and length"),
            ("seed", [1], "one entry"),
            ("sinks", q[1:2], "an entry for each of Q's heads"),
            ("kv_lengths", [batch], "an entry for each sequence"),
            ("kv_offsets", [batch + 1], "an entry for each sequence, and one more"),
        ):
            if name in self:
                rules.append((op.equal(shapes[name], shape), f"{name} must have {wanted}"))
        listed = ", ".join(f"{name} is {op.show(shape)}" for name, shape in shapes.items())
        return [(condition, f"tt.attention: {message}: {listed}") for condition, message in rules]
