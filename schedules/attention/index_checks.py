"""Fail for a bad length, offset, page or index that attention would use.

These are kernels of their own, ahead of the main one: ptxas would run its wgmma instructions one by one if
it could fail. That kernel still keeps every entry inside its arrays, since unused ones may hold anything.
"""

from tvm import tirx

from tvm_tile import ir
from tvm_tile import tile as tt
from tvm_tile.ir import Buffer, Expr
from tvm_tile.schedules.common import operands as op
from tvm_tile.schedules.common.user_functions import reads_argument
from tvm_tile.tile.checks import checked

from .block_map import TOGETHER, each_group
from .key_ranges import Keys
from .plan import AttentionPlan
from .problem import Problem
from .query_rows import Rows

SLOTS = 8, 16
"""The tile of a page table's entries that a block checks."""
BAD_PAGE = "tt.attention: page_table has an entry in use that is not a page of K"


def _require(holds: Expr, message: str) -> None:
    tt.scalar(checked(ir.i32(0), holds, f"tt.attention: {message}"), "checked")


def _span(offsets: Buffer, b: Expr, total: Expr, name: str, side: str) -> Expr:
    """The length of sequence b."""
    start, stop = (tt.scalar(ir.i64(offsets[b + n]), "offset") for n in range(2))
    is_good = tirx.all(start >= 0, start <= stop, stop <= ir.i64(total))
    _require(is_good, f"{name} must not fall, and must lie from 0 to the length of {side}")
    return tt.scalar(ir.i32(tirx.Select(is_good, stop - start, ir.i64(0))), "length")


def _is_page(problem: Problem, b: Expr, slot: Expr) -> Expr:
    table = problem.page_table
    assert table is not None
    page = ir.i64(table[b, tirx.min(slot, ir.i32(table.shape[1]) - 1)])
    return tirx.all(page >= 0, page < ir.i64(problem.K.shape[0]))


def _page_size(problem: Problem) -> Expr:
    return tirx.max(ir.i32(problem.K.shape[2]), 1)


def _masks_pages(problem: Problem) -> bool:
    """Whether masks have a say in which pages are used."""
    return problem.page_table is not None and (problem.mask is not None or problem.mask_mod is not None)


def check_entries(problem: Problem) -> None:
    """Check each sequence's offsets and length, and the pages of the keys that its queries reach."""
    sizes, table = problem.sizes, problem.page_table
    if all(each is None for each in (problem.kv_lengths, problem.q_offsets, problem.kv_offsets, table)):
        return
    has_slots, together = table is not None and not _masks_pages(problem), SLOTS[0] * SLOTS[1]
    parts = tirx.max(op.ceildiv(ir.i32(sizes.shapes["page_table"][1]), together), 1) if has_slots else 1

    with tt.grid(sizes.batch, parts, warps=(1, 1), name="check") as (b, part):
        queries, length = ir.i32(sizes.queries), ir.i64(sizes.keys)
        if problem.q_offsets is not None:
            _require(ir.i64(problem.q_offsets[0]) == 0, "q_offsets must start at 0")
            queries = _span(problem.q_offsets, b, queries, "q_offsets", "Q")
        if problem.kv_offsets is not None:
            length = ir.i64(_span(problem.kv_offsets, b, length, "kv_offsets", "K"))
        if problem.kv_lengths is not None:
            most, length = length, tt.scalar(ir.i64(problem.kv_lengths[b]), "length")
            is_good = tirx.any(queries == 0, tirx.all(length >= 0, length <= most))
            _require(is_good, "kv_lengths must lie from 0 to the count of keys that a sequence has room for")
        if table is not None:
            has_pages = tirx.any(ir.i32(problem.K.shape[0]) > 0, queries == 0, length == 0)
            tt.scalar(checked(ir.i32(0), has_pages, BAD_PAGE), "checked")
        if not has_slots:
            return
        start, stop = Keys(problem, Rows(b, 0, 0, queries, None, queries), _page_size(problem)).blocks

        def check(i: Expr, j: Expr) -> Expr:
            slot = part * together + i * SLOTS[1] + j
            is_good = tirx.any(slot < start, slot >= stop, _is_page(problem, b, slot))
            return checked(ir.i32(0), is_good, BAD_PAGE)

        with ir.builder.If(tirx.all(queries > 0, part * together < stop)), ir.builder.Then():
            tt.Tile(SLOTS, check, name="checked")


def check_positions(problem: Problem, plan: AttentionPlan, is_mask_checked: bool) -> None:
    """At each kept position, check the functions' indices that are not proved good, and masked pages."""
    score_mod, mask_mod = (
        None if each is None or each.fault is None else each for each in (problem.score_mod, problem.mask_mod)
    )
    if score_mod is not None and reads_argument(score_mod.fault, 0):
        score_mod = None
    mask_mod = None if is_mask_checked else mask_mod
    if score_mod is None and mask_mod is None and not _masks_pages(problem):
        return
    entries, lines, tiles = map(ir.i32, problem.sizes.grid(plan))
    heads = [(score_mod and score_mod.fault, 2), (problem.mask_mod and problem.mask_mod.value, 1)]
    if problem.mask is None and not any(reads_argument(*each) for each in heads):
        lines = tirx.min(lines, 1)

    with each_group(problem, plan, (entries, lines, tiles), "check_positions") as (_, part, keys):
        first = tt.scalar(keys.blocks[0] + part * TOGETHER, "first")

        def check(n: Expr, j: Expr) -> Expr:
            start, value = (first + n) * plan.keys, ir.i32(0)
            position, is_kept = keys.position(row, start + j), keys.keeps(row, start, j, mask=True)
            if _masks_pages(problem):
                is_page = _is_page(problem, position[0], (start + j) // _page_size(problem))
                value = checked(value, tirx.any(tirx.Not(is_kept), is_page), BAD_PAGE)
            if score_mod is not None:
                value = score_mod.check(value, is_kept, 0, *position)
            if mask_mod is not None:
                value = mask_mod.check(value, keys.keeps(row, start, j, mask=True, mask_mod=False), *position)
            return value

        rows = tirx.Select(first < keys.blocks[1], tirx.min(keys.rows.left, plan.tile_rows), 0)
        with ir.builder.serial(rows) as row:
            tt.Tile((TOGETHER, plan.keys), check, name="checked")
