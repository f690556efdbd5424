"""Stored winners: which calls use them, and that old tables still open. The times here are made up."""

import json
import shutil
import subprocess
import sys
import zipfile
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pytest
from tvm.script import tirx as T

import tvm_tile as tt
from tests.references import normal
from tests.references.matmul import check_matmul
from tvm_tile.runtime import Runner
from tvm_tile.runtime.call import targets
from tvm_tile.schedules import MatmulPlan, tuned
from tvm_tile.schedules.attention import AttentionPlan, plan_attention
from tvm_tile.schedules.common.search import Added, Search
from tvm_tile.schedules.matmul_plan import plan_matmul
from tvm_tile.schedules.reduce.plan import RowPlan, plan_rows
from tvm_tile.tuning.calls import OpenCall
from tvm_tile.tuning.candidates import first_plans, neighbours

ROOT = Path(__file__).parents[2]
SM_80 = targets.cuda("sm_80").tvm
PLAN = MatmulPlan("mma", 32, 64, 32, (1, 2), 3)
# As format 1 was first written, less the names that have defaults. It must open in every release.
FORMAT_1 = """{"format": 1,
"device": {"name": "A card", "arch": "sm_80", "multiprocessors": 108}, "entries": [
{"planner": "plan_matmul", "problem": {"dtype": "float16", "engine": null, "batch": 1, "m": 100, "n": 128,
 "k": 64}, "plan": {"stages": 3, "engine": "mma", "rows": 32, "columns": 64, "depth": 32, "warps": [1, 2]},
 "seconds": 1.0, "default_seconds": 2.0},
{"planner": "plan_attention", "problem": {"dtype": "float16", "engine": null, "dims": [80, 80], "kv_heads": 8,
 "group": 4, "queries": 512, "keys": 512, "causal": true}, "plan": {"engine": "mma", "rows": 16, "keys": 32},
 "seconds": 1.0, "default_seconds": 2.0}
]}"""


@pytest.fixture(autouse=True)
def card(monkeypatch):
    """The same on a machine with a GPU."""
    monkeypatch.setattr(tuned, "multiprocessors", lambda target: 108)
    monkeypatch.setattr(tuned, "_gpu_name", lambda arch: "This card")


def write(path, device=None, problem=None, plan=None):
    table = json.loads(FORMAT_1)
    table["device"] |= device or {}
    table["entries"][0]["problem"] |= problem or {}
    table["entries"][0]["plan"] |= plan or {}
    path.write_text(json.dumps(table))
    tuned.forget()


def chosen(m=100, dtype="float16", engine=None, target=SM_80):
    return tuned.choose(plan_matmul, target, dtype, engine, 1, m, 128, 64)


def test_a_winner_serves_its_class_and_no_other(user_folder):
    write(user_folder / "card.json")
    assert [chosen(m) == PLAN for m in (64, 65, 100, 128, 129)] == [False, True, True, True, False]
    assert PLAN not in (chosen(dtype="bfloat16"), chosen(engine="wmma"))
    assert chosen(target=targets.cuda("sm_86").tvm) != PLAN

    def attention(dims, causal):
        return tuned.choose(plan_attention, SM_80, "float16", None, dims, 8, 4, 512, 512, causal)

    assert attention((80, 80), True) == AttentionPlan("mma", 16, 32)
    assert AttentionPlan("mma", 16, 32) not in (attention((96, 96), True), attention((80, 80), False))


@pytest.mark.parametrize(("stored", "served"), [({}, [0, 1, 2]), ({"mask_bytes": 1}, [1])])
def test_an_entry_without_a_later_argument_serves_every_value_of_it(user_folder, stored, served):
    table = json.loads(FORMAT_1)
    table["entries"][1]["problem"] |= stored
    (user_folder / "card.json").write_text(json.dumps(table))
    tuned.forget()
    problem = "float16", None, (80, 80), 8, 4, 512, 512, True
    plans = [tuned.choose(plan_attention, SM_80, *problem, mask_bytes=size) for size in range(3)]
    assert [size for size, plan in enumerate(plans) if plan == AttentionPlan("mma", 16, 32)] == served


def test_a_row_plan_serves_only_the_rows_that_it_holds(user_folder):
    plan = RowPlan("simt", 1, 128, 8, 5)
    problem = {"dtype": "float16", "engine": None, "length": 5000, "perpendicular": False}
    table = json.loads(FORMAT_1)
    table["entries"][0] |= {"planner": "plan_rows", "problem": problem, "plan": plan._asdict()}
    (user_folder / "card.json").write_text(json.dumps(table))
    tuned.forget()
    plans = [tuned.choose(plan_rows, SM_80, "float16", None, length, False) for length in (5120, 5128)]
    assert plans == [plan, plan_rows(SM_80, "float16", None, 5128, False)]


def test_a_shipped_winner_serves_only_the_sizes_that_were_timed():
    write(tuned.SHIPPED / "card.json")
    assert [chosen(m) == PLAN for m in (99, 100, 101)] == [False, True, False]


def test_an_array_call_runs_the_winner(user_folder):
    write(user_folder / "card.json")
    run, a, b = Runner(arch="sm_80", simulate=True), normal(0, 96, 64), normal(1, 64, 128)
    check_matmul(run(tt.matmul, a, b), a, b)
    (launch,) = run.launches
    assert (np.prod(launch.grid), np.prod(launch.block)) == (3 * 2, 2 * 32)


def test_tvmscript_is_scheduled_with_the_winner(user_folder):
    @T.prim_func(s_tir=True)
    def layer(
        A: T.Buffer((96, 64), "float16"), B: T.Buffer((64, 128), "float16"), C: T.Buffer((96, 128), "float16")
    ):
        T.tt.matmul(A, B, C)

    @T.prim_func(s_tir=True)
    def planned(
        A: T.Buffer((96, 64), "float16"), B: T.Buffer((64, 128), "float16"), C: T.Buffer((96, 128), "float16")
    ):
        T.tt.matmul(A, B, C, plan=PLAN)

    def steps(function):
        return str(tt.schedule(function, SM_80).trace)

    assert steps(layer) != steps(planned)
    write(user_folder / "card.json")
    assert steps(layer) == steps(planned)


def test_the_order_among_tables(user_folder):
    write(tuned.SHIPPED / "smaller.json", {"multiprocessors": 56})
    assert chosen() != PLAN
    write(tuned.SHIPPED / "alike.json", plan={"stages": 4})
    assert chosen().stages == 4
    write(user_folder / "alike.json", plan={"stages": 5})
    assert chosen().stages == 5
    write(tuned.SHIPPED / "own.json", {"name": "This card"}, plan={"stages": 6})
    assert chosen().stages == 6
    write(user_folder / "own.json", {"name": "This card"}, plan={"stages": 7})
    assert chosen().stages == 7


@pytest.mark.parametrize("part", ["problem", "plan"])
def test_an_entry_from_a_later_release_is_passed_over(user_folder, part):
    write(tuned.SHIPPED / "card.json")
    write(user_folder / "card.json", **{"plan": {"stages": 5}, part: {"later": 1}})
    with pytest.warns(UserWarning, match="'later' is not known to this release"):
        assert chosen() == PLAN


@pytest.mark.parametrize(
    ("changes", "reason"),
    [
        ({"plan": {"engine": "amx"}}, "engine must be one of"),
        ({"plan": {"engine": None}}, "engine must be str"),
        ({"plan": {"engine": "wgmma"}}, "'wgmma' cannot run this"),
        ({"plan": {"engine": "cpu"}}, "'cpu' cannot run this"),
        ({"plan": {"rows": "32"}}, "rows must be int"),
        ({"plan": {"rows": 32.5}}, "rows must be int"),
        ({"plan": {"fill": True}}, "fill must be int"),
        ({"plan": {"warps": [1, 2, 1]}}, "warps must be tuple"),
        ({"problem": {"m": "100"}}, "m must be int"),
        ({"problem": {"dtype": {}}}, "dtype must be str"),
    ],
    ids=str,
)
def test_an_unusable_entry_gives_way_to_the_next_table(user_folder, changes, reason):
    write(tuned.SHIPPED / "card.json")
    write(user_folder / "mine.json", **changes)
    with pytest.warns(UserWarning, match=f"mine.json is ignored: .*{reason}"):
        assert chosen() == PLAN


@pytest.mark.parametrize("plan", [{"rows": 17}, {"stages": 99}, {"rows": 0}, {"warps": [0, -1]}], ids=str)
def test_a_winner_that_the_engine_refuses_gives_way_to_the_default(user_folder, plan):
    write(user_folder / "mine.json", plan=plan)
    run, a, b = Runner(arch="sm_80", simulate=True), normal(0, 96, 64), normal(1, 64, 128)
    with pytest.warns(UserWarning, match=r"mine\.json is ignored"):
        check_matmul(run(tt.matmul, a, b), a, b)


def test_a_winner_never_replaces_the_engine_that_a_call_names(user_folder):
    write(user_folder / "mine.json", problem={"engine": "wmma"})
    with pytest.warns(UserWarning, match="its problem is for 'wmma'"):
        assert chosen(engine="wmma").engine == "wmma"


@pytest.mark.parametrize(
    "data",
    [
        FORMAT_1.replace("\n", "\r\n").encode("utf-8-sig"),
        FORMAT_1.encode("utf-16"),
        json.dumps(json.loads(FORMAT_1, parse_int=float), indent="\t", sort_keys=True).encode(),
    ],
    ids=["Notepad", "PowerShell", "floats"],
)
def test_a_table_that_another_program_saved(user_folder, data):
    (user_folder / "card.json").write_bytes(data)
    assert repr(chosen()) == repr(PLAN)


@pytest.mark.parametrize(
    ("text", "reason"),
    [
        (FORMAT_1[:200], "bad.json"),
        ("[]", "bad.json"),
        (FORMAT_1.replace('"format": 1', '"format": 2'), "format is 2, which needs a later tvm-tile"),
        (FORMAT_1.replace('"plan"', '"plot"'), "it has no 'plan'"),
    ],
    ids=["cut short", "no table", "later format", "no plan"],
)
def test_a_table_that_cannot_be_read_is_ignored_with_a_warning(user_folder, text, reason):
    write(tuned.SHIPPED / "card.json")
    (user_folder / "bad.json").write_text(text)
    with pytest.warns(UserWarning, match=reason):
        assert chosen() == PLAN


def test_a_table_survives_writing_and_a_name_stays_in_its_folder(tmp_path):
    write(tmp_path / "first.json", {"name": "../NVIDIA H100 (80GB)"})
    table = tuned.Table.read(tmp_path / "first.json")
    assert table.device.file_name == "nvidia-h100-80gb.json"
    table.write(tmp_path / "second.json")
    assert json.loads((tmp_path / "second.json").read_text()) == json.loads(
        (tmp_path / "first.json").read_text()
    )


@pytest.mark.slow
def test_tables_ship_in_the_wheel(tmp_path):
    source = tmp_path / "source"
    shutil.copytree(ROOT / "schedules", source / "schedules", ignore=shutil.ignore_patterns("__pycache__"))
    (source / "tvm_tile").mkdir()
    for name in ("pyproject.toml", "README.md", "LICENSE", "tvm_tile/__init__.py", "tvm_tile/schedules"):
        shutil.copy(ROOT / name, source / name, follow_symlinks=False)
    write(source / "schedules" / "tuned" / "card.json")
    options = "--quiet", "--no-deps", "--no-build-isolation", "--no-index", "--wheel-dir", tmp_path
    subprocess.run([sys.executable, "-m", "pip", "wheel", source, *options], check=True)
    (wheel,) = tmp_path.glob("*.whl")
    assert "tvm_tile/schedules/tuned/card.json" in zipfile.ZipFile(wheel).namelist()


def test_a_table_that_the_release_wrote_still_picks_its_plans(user_folder):
    """`tt.tune` of 7c5d08e wrote it for these calls, with made-up times."""
    path = Path(shutil.copy(Path(__file__).with_name("released_table.json"), user_folder))
    tuned.forget()
    x, keys = normal(0, 40, 600), normal(0, 1, 2, 90, 64)
    calls = [
        partial(tt.matmul, normal(0, 200, 96), normal(0, 96, 136)),
        partial(tt.matmul, normal(0, 8, 256), tt.quantize(normal(0, 256, 128))),
        partial(tt.attention, normal(0, 1, 4, 70, 64), keys, keys),
        partial(tt.reduce, x, "sum", 1),
        partial(tt.softmax, x),
        partial(tt.rms_norm, normal(0, 9, 3000), normal(0, 3000)),
        partial(tt.topk, x, 3),
    ]
    for call, entry in zip(calls, tuned.Table.read(path).entries, strict=True):
        opened = OpenCall(call, SM_80)
        plan = tuned.choose(opened.planner, SM_80, **opened.problem)
        assert plan != opened.default
        assert json.loads(json.dumps(plan._asdict())).items() >= entry.plan.items()


def test_a_users_own_plan_has_neighbours_and_is_stored(user_folder):
    class Strip(NamedTuple):
        width: int
        unroll: bool = False

        def serves(self, measured, asked):
            return asked["length"] % self.width == 0

    def plan_strip(target, length, wrap: Added[bool] = False):
        return Strip(8)

    search = Search(SM_80, {"length": 48, "wrap": False}, 108)
    assert first_plans(Strip(8), search) + neighbours(Strip(8), search) == [Strip(8), Strip(16), Strip(4)]
    entry = tuned.Entry("plan_strip", {"length": 48}, {"width": 16}, 1.0, 2.0)
    tuned.Table(tuned.Device("A card", "sm_80", 108), (entry,)).write(user_folder / "card.json")
    tuned.forget()
    assert [tuned.choose(plan_strip, SM_80, n, wrap=True).width for n in (48, 56, 64, 80)] == [16, 8, 16, 8]
