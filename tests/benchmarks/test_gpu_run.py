"""The GPU harness as a whole, rehearsed at tiny sizes. No test here measures speed."""

# ruff: noqa: E402

import json
import os
import re
import subprocess
import sys
import time
from dataclasses import replace
from types import SimpleNamespace

import pytest

torch = pytest.importorskip("torch")
pytest.importorskip("triton")

from benchmarks.gpu import __main__ as harness
from benchmarks.gpu import measure, probes, report, timing
from benchmarks.gpu.cases import all_cases
from benchmarks.gpu.cases.case import plain
from benchmarks.gpu.goals import GOALS, OURS
from benchmarks.gpu.parts import speed, tests
from benchmarks.gpu.search import Search
from benchmarks.gpu.session import CHECKOUT, Session
from tvm_tile.schedules import tuned

SQUARE = "dense matmul: square 1024x1024x1024 f16"


@pytest.fixture
def session(tmp_path):
    results = {"rehearsal": True, "machine": {"device": "the simulator"}}
    with (tmp_path / "log.txt").open("w") as log:
        session = Session(tmp_path, log, results, simulate=True, deadline=time.monotonic() + 900)
        yield session
        session.workers[0].stop()


@pytest.mark.slow
def test_a_rehearsal_checks_times_tunes_and_saves(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(os, "environ", os.environ.copy())
    options = (
        "--simulate",
        "--jobs",
        "1",
        "--minutes",
        "30",
        "--only",
        SQUARE,
        "--only",
        "simt softmax in a cluster",
    )
    options += "--only", "plans of 8x64x256 int4"
    parts = [f"--part={name}" for name in harness.PARTS if name != "tests"]
    assert harness.main(["--out", str(tmp_path), *options, *parts]) == 0

    results = json.loads((tmp_path / "results.json").read_text())
    statuses = {part: [row["status"] for row in results[part]] for part in report.PARTS if part in results}
    assert statuses.pop("streams") == []
    assert statuses == {part: ["ok"] for part in ("agreement", "speed", "plans", "sanitizer", "tuning")}
    assert set(results["speed"][0]["seconds"]) == {OURS, "cuBLAS"} and not results["goals"]
    for text in (capsys.readouterr().out, (tmp_path / "results.md").read_text()):
        assert "nothing here is speed" in text and "Ratio" not in text
    (table,) = map(tuned.Table.read, (tmp_path / "tuned").iterdir())
    assert [entry.planner for entry in table.entries] == ["plan_matmul"]

    fixture = probes.load(tmp_path / "fixtures.npz")["simt softmax in a cluster"]
    assert not fixture.is_from_hardware and probes.replay(fixture) == 0
    fixture.sample[3] += 1
    with pytest.raises(AssertionError, match="the error is"):
        probes.replay(fixture)


@pytest.mark.long
def test_the_command_goes_through_the_stand_in_driver_and_keeps_nothing_from_it(stand_in, tmp_path):
    out = tmp_path / "out"
    test = "tests/schedules/matmul/test_matmul_features_weights.py::test_from_a_script"
    rows = "wgmma int4 weights", "mma split matmul", SQUARE, test
    command = [sys.executable, "-m", "benchmarks.gpu", "--out", out, "--jobs=1", "--minutes=60"]
    environment = os.environ | stand_in.environment()
    done = subprocess.run([*command, *(f"--only={row}" for row in rows)], cwd=CHECKOUT, env=environment)
    assert done.returncode == 0, (out / "log.txt").read_text()
    assert stand_in.events("fault") == [] and len(stand_in.events("launch")) > 20

    results, text = json.loads((out / "results.json").read_text()), (out / "results.md").read_text()
    statuses = {part: [row["status"] for row in results[part]] for part in report.PARTS if part in results}
    assert statuses.pop("speed") == ["skipped: the stand-in does not serve PyTorch"]
    counts = {"agreement": 2, "streams": 2, "plans": 0, "sanitizer": 2, "tests": 1, "tuning": 1}
    assert statuses == {part: ["ok"] * count for part, count in counts.items()}

    assert "stand-in" in text.splitlines()[0].lower() and "nothing here is a result from hardware" in text
    assert results["rehearsal"] and not results["goals"] and not results["speed"][0]["seconds"]
    assert not re.search("seconds|speedup", json.dumps(results["tuning"]))
    assert sorted(each.name for each in out.iterdir()) == ["log.txt", "results.json", "results.md"]
    assert not list(tmp_path.rglob("tuned/*"))


@pytest.mark.slow
def test_a_case_that_hangs_costs_its_own_row(session, monkeypatch):
    def timed(device, title):
        time.sleep(1000 * title.endswith("bf16"))
        return {"seconds": {OURS: 1.0}, "errors": {}}

    monkeypatch.setattr(measure, "warm", lambda *_: None)
    monkeypatch.setattr(measure, "measure", timed)
    session.only, session.patience = ["dense matmul: square 1024"], 1
    speed.run(session)
    saved = json.loads((session.out / "results.json").read_text())
    assert [row["status"] for row in saved["speed"]] == ["FAILED: no answer in 1 s", "ok"]


def test_rows_past_the_deadline_are_not_failures(session):
    session.deadline = time.monotonic()
    speed.run(session)
    assert {row["status"] for row in session.results["speed"]} == {"not reached"}


DEVICE_TESTS = """
import time, pytest
from hypothesis import given, strategies
Runner = None
@pytest.fixture
def run(): pass
def test_needs_no_device(): assert False
@pytest.mark.parametrize("engine", ["cpu"])
def test_on_the_host(run, engine): assert False
def test_hangs(run): time.sleep(1000)
def test_fails(run): assert 1 == 2
def test_passes(run): pass
@given(strategies.booleans())
def test_a_property(x): pass
"""


@pytest.mark.long
def test_a_test_that_hangs_costs_its_own_row(session, tmp_path):
    (tmp_path / "test_device.py").write_text(DEVICE_TESTS)
    (tmp_path / "test_other.py").write_text("import a_package_that_is_missing")
    (tmp_path / "test_torch_cuda.py").write_text("def test_a_graph(): pass")
    session.simulate, session.patience = False, 2
    tests.run(session, str(tmp_path))
    assert {re.split("/|::", row["name"])[-1]: row["status"] for row in session.results["tests"]} == {
        "test_other.py": "skipped: a package is missing",
        "test_a_graph": "ok",
        "test_a_property": "ok",
        "test_hangs": "FAILED: it hung or faulted",
        "test_fails": "FAILED: assert 1 == 2",
        "test_passes": "ok",
    }
    assert session.results["tests"][1]["name"].endswith("test_a_graph")


def test_a_search_times_the_fastest_candidate_that_runs(monkeypatch):
    def candidate(seconds):
        return plain(lambda a, b: time.sleep(seconds) or a @ b)

    search = Search({"slow": candidate(0.2), "too large": candidate("many"), "quick": candidate(0)})
    contenders = {"peer": search, "hopeless": Search({"too large": candidate("many")})}
    case = replace(all_cases("cpu")[SQUARE], contenders=contenders)
    monkeypatch.setattr(measure, "all_cases", lambda _: {SQUARE: case})
    found = measure.measure("cpu", SQUARE)
    assert found["tiles"] == {"peer": "quick"} and found["seconds"]["peer"] < 0.2
    assert list(found["errors"]) == ["hopeless"] and "hopeless" not in found["seconds"]


def test_wrong_and_unwritten_results_are_caught():
    def all_but_one(a, b):
        out = torch.empty(len(a), b.shape[1], dtype=a.dtype)
        out.view(-1)[1:] = (a @ b).view(-1)[1:]
        return out

    contenders = {
        OURS: plain(torch.matmul),
        f"{OURS} unwritten": plain(all_but_one),
        f"{OURS} inexact": plain(lambda a, b: a @ b * 1.02),
        "inexact peer": plain(lambda a, b: a @ b * 1.02),
        "wrong peer": plain(lambda a, b: b @ a),
    }
    case, errors = replace(all_cases("cpu")[SQUARE], contenders=contenders), {}
    measure.check(case, case.inputs(), errors)
    assert set(errors) == {f"{OURS} unwritten", f"{OURS} inexact", "wrong peer"}
    assert "nan" in errors[f"{OURS} unwritten"]


def test_device_time_is_between_the_events_and_goes_through_every_set(monkeypatch):
    """On a mock device, whose clock only its work moves."""
    clock, used = SimpleNamespace(ms=0.0), []

    class Event:
        def __init__(self, enable_timing):
            self.at = None

        def record(self):
            self.at = clock.ms

        def elapsed_time(self, end):
            return end.at - self.at

    def work(ms, name=None):
        clock.ms += ms
        used.append(name)

    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.cuda, "Event", Event)
    monkeypatch.setattr(torch.cuda, "_sleep", lambda cycles: work(50))
    contenders = {"a": [lambda: work(0.25, "a0"), lambda: work(0.75, "a1")], "b": [lambda: work(8)]}
    assert timing.medians(contenders, on_host=False) == pytest.approx({"a": 0.5e-3, "b": 8e-3})
    assert used.count("a0") == used.count("a1") >= 5 * timing.SAMPLES


def test_a_kernel_that_never_ends_fails_its_case(monkeypatch):
    case = all_cases("cpu")[SQUARE]
    case = replace(case, contenders={"stuck": plain(torch.matmul)})
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(
        torch.cuda, "Event", lambda: SimpleNamespace(record=lambda: None, query=lambda: False)
    )
    monkeypatch.setattr(timing, "_HUNG_SECONDS", 0)
    with pytest.raises(RuntimeError, match="stuck: a kernel is still running"):
        measure.check(case, case.inputs(), {})


def row(name, **seconds):
    facts = {"suite": "dense matmul", "flops": 10**12, "moved": 0, "errors": {}, "status": "ok"}
    return {"name": f"dense matmul: {name}", "seconds": seconds, **facts}


@pytest.mark.parametrize(
    ("second", "verdict"),
    [
        ({OURS: 1, "cuBLAS": 0.95}, "met"),
        ({OURS: 1, "cuBLAS": 2, "Triton": 0.89}, "missed"),
        ({"cuBLAS": 1}, "incomplete: 1 of 2 cases"),
        ({OURS: 1}, "incomplete: 1 of 2 cases"),
    ],
)
def test_a_goal_is_judged_on_the_fastest_peer_of_every_case(second, verdict):
    rows = [row("first", tvm_tile=0.002, cuBLAS=0.003, Triton=0.004), row("second", **second)]
    assert GOALS[0].judge(rows)["verdict"] == verdict
    results = {"rehearsal": False, "machine": {"device": "a mock"}, "speed": rows}
    text = report.markdown({**results, "goals": report.goals(results)})
    assert "| first | 1.50 | 500 TFLOP/s | 2000.0 | 3000.0 | 4000.0 |" in text and f"| {verdict} |" in text
    assert "FlashAttention-3, FlashInfer, Marlin and DeepGEMM were not run" in report.summary(results)


def test_without_a_gpu_the_command_says_how_to_rehearse(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    with pytest.raises(SystemExit):
        harness.main(["--out", str(tmp_path)])
    assert "pass --simulate" in capsys.readouterr().err
