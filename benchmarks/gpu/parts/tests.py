"""Run the tests that put kernels on the device. This module is also the plugin that pytest is given."""

import faulthandler
import json
import os
import re
import sys
import tempfile
from collections.abc import Generator
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pytest
import tvm

from ..report import FAILED, NOT_REACHED, OK, SKIPPED

if TYPE_CHECKING:
    from ..session import Session

_OF_PYTORCH = "test_torch_cuda.py"


def run(session: "Session", tests: str = "tests") -> None:
    with tempfile.TemporaryDirectory() as folder:
        record = Path(folder, "record")
        record.touch()
        settings = {"record": str(record), "patience": session.patience, "only": list(session.only)}
        settings["one of each"] = session.simulate
        options = ["-p", __name__, f"--device-tests={json.dumps(settings)}", "-p", "no:cacheprovider", "-q"]
        options += ["-n", str(session.jobs), "--max-worker-restart=1000", "--continue-on-collection-errors"]
        options += ["-m", ""]  # Long tests too: on a device they are quick.
        options += ["--maxschedchunk=1"]  # Or else the first tests would all go to one worker.
        status = session.command([sys.executable, "-m", "pytest", *options, tests], session.seconds_left)
        statuses = dict(map(json.loads, record.read_text().splitlines()))
    # 1 is for failed tests, which have their own rows, and 5 for none at all.
    if status not in (None, 0, 1, 5) or (status == 1 and not statuses):
        statuses["pytest"] = f"{FAILED}: it exited with {status}; see log.txt"
    session.results["tests"] = [{"name": name, "status": each} for name, each in statuses.items()]
    session.save()


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addoption("--device-tests", type=json.loads, help="the settings that benchmarks.gpu passes")


def pytest_configure(config: pytest.Config) -> None:
    settings = config.getoption("--device-tests")
    is_worker = hasattr(config, "workerinput")
    config.pluginmanager.register(_Guard(settings) if is_worker else _Record(Path(settings["record"])))


class _Guard:
    """In each of xdist's workers. When one ends, xdist fails its present test and starts another."""

    def __init__(self, settings: dict[str, Any]) -> None:
        self._settings = settings

    def pytest_collection_modifyitems(self, items: list[Any]) -> None:
        named = [
            item for item in items if any(text in item.nodeid for text in self._settings["only"] or [""])
        ]
        groups = [[item for item in named if _turn(item) == turn] for turn in range(4)]
        items[:] = [
            item for group in groups for item in (group[:1] if self._settings["one of each"] else group)
        ]

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_call(self) -> Generator[None, Any, Any]:
        faulthandler.dump_traceback_later(self._settings["patience"], exit=True, file=sys.__stderr__ or 2)
        try:
            return (yield)
        except Exception:
            if not _gpu_works():
                os._exit(1)
            raise
        finally:
            faulthandler.cancel_dump_traceback_later()


def _turn(item: Any) -> int | None:
    """First PyTorch's streams and graphs, then property, quick and slow tests. None needs no device."""
    if item.path.name == _OF_PYTORCH:
        return 0
    if hasattr(item, "callspec") and re.search(r"\bcpu\b", item.callspec.id):
        return None
    if getattr(item.function, "is_hypothesis_test", False) and hasattr(item.module, "Runner"):
        return 1
    if "run" in getattr(item, "fixturenames", ()):
        return 3 if item.get_closest_marker("slow") else 2
    return None


def _gpu_works() -> bool:
    """After a fault, every later call in the process fails too."""
    try:
        if tvm.cuda().exist:
            tvm.cuda().sync()
    except Exception:
        return False
    return True


class _Record:
    """In xdist's main process. It writes a line whenever a test's status changes."""

    def __init__(self, path: Path) -> None:
        self._path, self._has_list = path, False

    def pytest_xdist_node_collection_finished(self, ids: list[str]) -> None:
        for name in [] if self._has_list else ids:
            self._write(name, NOT_REACHED)
        self._has_list = True

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        if report.failed:
            lacks_package = "ModuleNotFoundError" in report.longreprtext
            self._write(
                report.nodeid,
                f"{SKIPPED}: a package is missing" if lacks_package else f"{FAILED}: it cannot be collected",
            )

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if report.failed:
            reason = getattr(getattr(report.longrepr, "reprcrash", None), "message", "it hung or faulted")
            self._write(report.nodeid, f"{FAILED}: {' '.join(reason.split())[:200]}")
            print(report.longreprtext, flush=True)  # pytest's own summary is lost if time runs out.
        elif report.skipped or report.when == "call":
            self._write(report.nodeid, SKIPPED if report.skipped else OK)

    def _write(self, name: str, status: str) -> None:
        with self._path.open("a") as file:
            print(json.dumps([name, status]), file=file)
