"""The plans that are tried on a GPU."""

from functools import partial

import numpy as np
import pytest

import tvm_tile as tt
from tests.references import normal
from tests.references.matmul import check_matmul
from tvm_tile.runtime import Runner
from tvm_tile.runtime.call import targets
from tvm_tile.schedules import MatmulPlan
from tvm_tile.schedules.common.devices import multiprocessors
from tvm_tile.schedules.common.search import Search
from tvm_tile.tuning.calls import OpenCall
from tvm_tile.tuning.candidates import first_plans, neighbours

HOPPER = targets.cuda("sm_90a").tvm
WIDE = MatmulPlan("wgmma", 128, 256, 64, (8, 1), 4, blocks=132)
X, HEADS = normal(0, 256, 256), normal(0, 1, 2, 256, 64)


def search_of(call, target=HOPPER, sms=132):
    opened = OpenCall(call, target)
    return Search(target, opened.problem, sms), opened.default


@pytest.mark.parametrize(
    ("call", "fields"),
    [
        (partial(tt.matmul, X, X, engine="mma"), {"rows", "columns", "depth", "warps", "stages", "fill"}),
        (partial(tt.matmul, X, X, engine="wgmma"), {"cluster", "across", "stream", "pingpong", "transposed"}),
        (partial(tt.attention, HEADS, HEADS, HEADS), {"rows", "keys", "warps", "stages", "fill", "blocks"}),
        (partial(tt.attention, HEADS, HEADS, HEADS, engine="wgmma"), {"cluster"}),
        (partial(tt.reduce, X, "sum", 1), {"outputs", "threads", "vector", "fill", "steps", "cluster"}),
        (partial(tt.softmax, X), {"outputs", "threads", "steps", "cluster"}),
    ],
    ids=["matmul", "wgmma matmul", "attention", "wgmma attention", "reduce", "softmax"],
)
def test_neighbours_vary_every_size(call, fields):
    search, default = search_of(call)
    changed = {
        f
        for plan in neighbours(default, search)
        for f in plan._fields
        if getattr(plan, f) != getattr(default, f)
    }
    assert changed >= fields and "engine" not in changed


@pytest.mark.parametrize("switch", ["stmatrix", "launch_dependents", "unpack_ahead", "run_ahead"])
def test_each_switch_is_tried_where_it_changes_the_code(switch):
    pages, table = normal(0, 16, 2, 16, 64), np.zeros((1, 16), "int32")
    whole, attention = partial(tt.matmul, X, X, engine="wgmma"), partial(tt.attention, HEADS)
    useful, useless = {
        "stmatrix": (whole, partial(whole, engine="mma")),
        "launch_dependents": (partial(tt.matmul, normal(0, 8, 16384), normal(1, 16384, 32)), whole),
        "unpack_ahead": (partial(tt.matmul, X, tt.quantize(X)), whole),
        "run_ahead": (partial(attention, pages, pages, page_table=table), partial(attention, HEADS, HEADS)),
    }[switch]
    for call, values in (useful, 2), (useless, 1):
        search, default = search_of(call)
        assert len({getattr(plan, switch) for plan in (default, *neighbours(default, search))}) == values


def test_wider_keys_and_three_consumers_are_tried():
    heads = normal(0, 1, 32, 2048, 64)
    search, default = search_of(partial(tt.attention, heads, heads, heads))
    tried = [each for plan in first_plans(default, search) for each in (plan, *neighbours(plan, search))]
    assert {(128, 160), (128, 176), (192, 128)} <= {(plan.rows, plan.keys) for plan in tried}


def test_no_neighbour_is_beyond_shared_memory():
    search, _ = search_of(partial(tt.matmul, X, X))
    assert {plan.stages for plan in neighbours(WIDE, search)} == {3, 4}


@pytest.mark.parametrize("length", [9, 600, 2049])
def test_every_row_plan_holds_the_longest_row_of_its_class(length):
    search, default = search_of(partial(tt.softmax, normal(0, 2, length)))
    assert all(plan.width(False) >= 2 ** length.bit_length() for plan in neighbours(default, search))


def test_plans_are_cut_to_a_remote_card_with_other_multiprocessors():
    search, default = search_of(partial(tt.matmul, X, X, engine="wgmma"), sms=multiprocessors(HOPPER) // 2)
    assert {plan.fill for plan in first_plans(default._replace(fill=2 * search.multiprocessors), search)} == {
        0,
        search.multiprocessors,
    }
    assert all(
        search.multiprocessors - 2 <= plan.blocks <= search.multiprocessors
        for plan in first_plans(default, search)
    )


@pytest.mark.slow
def test_a_neighbour_that_no_planner_offers_is_right():
    search, _ = search_of(partial(tt.matmul, X, X))
    (plan,) = (each for each in neighbours(WIDE, search) if each.columns == 240)
    a, b = normal(0, 130, 200), normal(1, 200, 200)
    check_matmul(Runner("wgmma")(tt.matmul, a, b, plan=plan), a, b)
