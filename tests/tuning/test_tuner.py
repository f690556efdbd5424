"""Tuning on the CPU engine, here and through an RPC server on this machine."""

import os
import socket
import time
from functools import partial

import numpy as np
import pytest
from tvm import rpc

import tvm_tile as tt
from tests.references import normal
from tests.references.matmul import check_matmul
from tvm_tile.cli import main
from tvm_tile.runtime.call import targets
from tvm_tile.runtime.call.dispatch import jobs
from tvm_tile.schedules import tuned
from tvm_tile.tuning import Trial, Tuner, candidates, device, workers
from tvm_tile.tuning.calls import OpenCall

pytestmark = pytest.mark.usefixtures("without_torch")

A, B = normal(0, 70, 96, dtype="float32"), normal(1, 80, 96, dtype="float32").T
PRODUCT = partial(tt.matmul, A, B)


def plan_of(call):
    return jobs(None, call)[0].calls[0].arguments["plan"]


@pytest.fixture
def scripted(monkeypatch):
    """`scripted(seconds)` gives each plan the time `seconds(plan)`, and runs nothing."""

    def script(seconds):
        monkeypatch.setattr(Tuner, "_attempt", lambda *args: (Trial(p, seconds(p)) for p in args[-1]))

    return script


@pytest.mark.slow
def test_only_right_plans_are_timed_and_a_crash_costs_one(monkeypatch, capsys):
    default = plan_of(PRODUCT)
    right, wrong, crashing, impossible = (default._replace(rows=rows) for rows in (24, 32, 48, 0))
    monkeypatch.setattr(candidates, "first_plans", lambda *_: [default, wrong, impossible, crashing, right])
    functions, on_device, measure = OpenCall.functions, OpenCall.on_device, device.measure
    relu = OpenCall(partial(PRODUCT, epilogue="relu"), None)

    def planted_functions(self, plan):
        return (
            functions(relu, default)
            if plan == wrong
            else functions(self, default if plan == crashing else plan)
        )

    def planted_call(self, plan, *args):
        monkeypatch.setattr(device, "measure", (lambda _: os._exit(1)) if plan == crashing else measure)
        return on_device(self, plan, *args)

    monkeypatch.setattr(OpenCall, "functions", planted_functions)
    monkeypatch.setattr(OpenCall, "on_device", planted_call)
    out = np.zeros((70, 80), "float32")
    with Tuner(workers=1) as tuner:
        result = tuner.tune(partial(PRODUCT, out=out), trials=5)
        with pytest.raises(RuntimeError, match="only zeros and NaN"):
            tuner.tune(partial(tt.matmul, A * 0, B), trials=1)

    errors = {trial.plan: trial.error for trial in result.trials}
    assert [trial.plan for trial in result.trials if trial.seconds] == [default, right]
    assert "its out differs from the default plan's" in errors[wrong]
    assert errors[crashing] == "its process crashed" and errors[impossible]
    assert f"us  {right}" in capsys.readouterr().err
    assert not out.any()
    assert plan_of(PRODUCT) == result.plan in (default, right)
    check_matmul(PRODUCT(), A, B)


@pytest.mark.slow
def test_the_command_tunes_through_an_rpc_server(capsys):
    server = rpc.Server("127.0.0.1", key="bench", silent=True)
    where = "--remote", f"127.0.0.1:{server.port}/bench", "--target", targets.host().description
    try:
        shapes = "1x4x40x32", "1x2x50x32", "1x2x50x32", "mask=40x50:bool"
        assert main(["tune", "attention", *shapes, *where, "--trials", "2", "--workers", "1"]) == 0
    finally:
        server.terminate()
    assert "Timed 2 of 2 plans" in capsys.readouterr().out
    (table,) = map(tuned.Table.read, tuned.user_folder().iterdir())
    (entry,) = table.entries
    assert table.device == tuned.Device.cpu(targets.host().tvm)
    assert (entry.planner, entry.problem["keys"]) == ("plan_attention", 50)


def test_the_search_climbs_and_later_calls_use_the_winner(scripted):
    default = plan_of(PRODUCT)
    PRODUCT()
    best = default._replace(depth=default.depth // 8, columns=default.columns * 2)
    scripted(lambda plan: 1 + abs(np.log2(np.divide(plan[1:4], best[1:4]))).sum())
    result = tt.tune(tt.matmul, A, B, progress=False)
    assert (result.plan, result.default.plan, result.speedup) == (best, default, 5)
    compiled = tt.runtime.cache.info().compiled
    check_matmul(PRODUCT(), A, B)
    assert tt.runtime.cache.info().compiled == compiled + 1
    assert plan_of(partial(tt.matmul, A[:66], B)) == best != plan_of(partial(tt.matmul, A[:64], B))


def test_a_new_result_replaces_only_its_class_and_noise_does_not_win(scripted):
    default = plan_of(PRODUCT)
    scripted(lambda plan: 1.0 if plan == default else 0.5)
    first = tt.tune(tt.matmul, A, B, trials=3, progress=False)
    tt.tune(tt.matmul, A[:20], B, trials=3, progress=False)
    assert len(first.trials) == 3 and first.plan != default
    scripted(lambda plan: 1.0 if plan == default else 0.99)
    assert tt.tune(tt.matmul, A[:66], B, progress=False).plan == default == plan_of(PRODUCT)
    assert [entry.problem["m"] for entry in tuned.Table.read(first.path).entries] == [20, 66]


def test_a_remote_gpu_chooses_the_target_and_names_the_table(scripted, monkeypatch):
    card = tuned.Device("A mock card", "sm_90a", 114)
    monkeypatch.setattr(Tuner, "_gpu", lambda *_: card)
    scripted(lambda plan: 1.0 if plan.engine == "wgmma" else 2.0)
    half = normal(0, 64, 64)
    result = tt.tune(tt.matmul, half, half, remote="127.0.0.1:9090", progress=False)
    assert result.path.name == "a-mock-card.json" and tuned.Table.read(result.path).device == card
    assert result.plan.engine == "wgmma" and result.plan.blocks <= 114
    with pytest.raises(ValueError, match="the target is sm_80, but the GPU is sm_90a"):
        tt.tune(tt.matmul, half, half, target=targets.cuda("sm_80").tvm)


def test_a_session_sees_the_gpu_that_array_calls_do_or_none():
    found = device.describe_gpu(None, 0)
    assert (found and found.arch) == targets.gpu_arch()


def test_a_table_of_a_later_format_is_not_overwritten(user_folder):
    path = user_folder / tuned.Device.cpu(targets.host().tvm).file_name
    path.write_text('{"format": 2}')
    with pytest.warns(UserWarning), pytest.raises(ValueError, match="needs a later tvm-tile"):
        tt.tune(tt.matmul, A, B)
    assert path.read_text() == '{"format": 2}'


@pytest.mark.parametrize(
    ("args", "options", "error", "message"),
    [
        ((tt.matmul, A, B), {"trials": 0}, ValueError, "trials must be a positive integer"),
        ((tt.matmul, A, B), {"remote": "127.0.0.1"}, ValueError, "remote must be 'host:port'"),
        ((tt.matmul, A, B), {"plan": tt.schedules.MatmulPlan("cpu", 8, 8, 8)}, ValueError, "no plan to tune"),
        ((tt.matmul, A[:0], B), {}, ValueError, "empty array"),
        ((tt.matmul, A, A), {}, ValueError, "inner size"),
        ((np.matmul, A, B), {}, TypeError, "op must make one array call"),
    ],
)
def test_refusals(args, options, error, message):
    with pytest.raises(error, match=message):
        tt.tune(*args, **options)


def test_the_simulator_is_refused():
    with tt.simulate(), pytest.raises(ValueError, match="the simulator has no clock"):
        tt.tune(tt.matmul, A, B)


@pytest.mark.slow
def test_a_server_that_never_answers_is_given_up():
    with socket.create_server(("127.0.0.1", 0)) as silent:
        remote = f"127.0.0.1:{silent.getsockname()[1]}"
        with Tuner(remote=remote, timeout=0.2) as tuner, pytest.raises(ConnectionError, match="no answer"):
            tuner.tune(PRODUCT)


def test_work_is_shared_and_no_worker_has_two_tasks_at_once():
    def task(busy, item):
        busy.append(item)
        time.sleep(0.001)
        return busy.pop() * 2

    assert dict(workers.in_parallel([[], [], []], task, range(20))) == {n: n * 2 for n in range(20)}


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float32", "float64", "int32"])
def test_results_agree_only_within_rounding(dtype):
    expected = np.array([100, -3, 7, 1], dtype)
    assert device.agrees(expected.copy(), expected)
    assert not device.agrees(np.array([100, -3, 10, 1], dtype), expected)
    if dtype != "int32":
        assert device.agrees(np.nextafter(expected, expected * 2), expected)
        assert not device.agrees(np.array([100, -3, np.nan, 1], dtype), expected)
        assert not device.agrees(expected, np.array([100, -3, -np.inf, 1], dtype))
