"""Tune the plain cases, the furthest behind its peers first, and write the table that can ship."""

import tempfile
from pathlib import Path

from tvm_tile.runtime import Runner
from tvm_tile.schedules.tuned import Table
from tvm_tile.tuning import Tuner
from tvm_tile.tuning.workers import summary

from ..cases import all_cases
from ..goals import OURS, Goal
from ..session import Session

_SUITES = ("dense matmul", "dense attention", "bandwidth")
_LARGEST = 2**30  # Each plan's result is checked on the host, which is slow for more bytes than these.
_SECONDS_EACH, _LEAST_SECONDS = 20, 10


def run(session: Session) -> None:
    ratios = {row["name"]: Goal(row["suite"]).ratio(row) for row in session.results.get("speed", [])}
    cases = all_cases(session.device)
    titles = [
        t
        for t, case in cases.items()
        if case.suite in _SUITES and case.moved <= _LARGEST and session.wants(t)
    ]
    titles.sort(key=lambda title: ratios.get(title) or float("inf"))
    rows = session.rows("tuning", [{"name": title} for title in titles])
    # A rehearsal's arrays are on the host. They go to the stand-in, or without one to the CPU engine.
    target = Runner().target if session.on_stand_in else None
    trials = 2 if session.is_rehearsal else 48
    with (
        tempfile.TemporaryDirectory() as discarded,
        Tuner(
            target=target,
            folder=discarded if session.on_stand_in else session.out / "tuned",
            workers=session.jobs,
            timeout=session.patience if session.is_rehearsal else 20,
            progress=False,
        ) as tuner,
    ):
        for row in rows:
            if session.seconds_left < _LEAST_SECONDS:
                break
            case = cases[row["name"]]
            try:
                seconds = min(_SECONDS_EACH, session.seconds_left - _LEAST_SECONDS)
                found = tuner.tune(case.contenders[OURS](*case.inputs()), trials=trials, seconds=seconds)
            except Exception as error:
                session.finish(row, session.failure(summary(error)))
                continue
            if session.on_stand_in:  # Its times are the simulator's.
                session.finish(row, trials=[{"plan": str(t.plan), "error": t.error} for t in found.trials])
                continue
            tried = [{**trial._asdict(), "plan": str(trial.plan)} for trial in found.trials]
            session.finish(row, plan=str(found.plan), speedup=found.speedup, trials=tried)
    if not session.is_rehearsal:
        for path in (session.out / "tuned").glob("*.json"):
            _drop_defaults(path)


def _drop_defaults(path: Path) -> None:
    """An entry whose winner is the default would only keep a later, better default from being used."""
    table = Table.read(path)
    Table(table.device, tuple(x for x in table.entries if x.seconds < x.default_seconds)).write(path)
