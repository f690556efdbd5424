"""Fixtures for every test."""

import gc
import os

import pytest
from hypothesis import HealthCheck, settings

from tests import driver
from tests.hardware import noting_results  # noqa: F401
from tests.runtime.processes import WITHOUT_TORCH
from tvm_tile.engines import ENGINES
from tvm_tile.runtime import Runner

# Idle workers of TVM's thread pool would spin on the cores that other test processes need.
os.environ.setdefault("TVM_THREAD_POOL_SPIN_COUNT", "0")

# Seeded, and with no deadline, since an example may compile a kernel. `--hypothesis-profile=long` tries more.
settings.register_profile(
    "quick", max_examples=10, derandomize=True, deadline=None, suppress_health_check=list(HealthCheck)
)
settings.register_profile("long", settings.get_profile("quick"), max_examples=200)
settings.load_profile("quick")


@pytest.fixture(scope="session", autouse=True)
def kernel_cache(tmp_path_factory):
    """Keeps the tests, and the processes that they start, out of the user's kernel cache."""
    with pytest.MonkeyPatch.context() as patch:
        folder = tmp_path_factory.mktemp("kernels")
        patch.setenv("TVM_TILE_CACHE_DIR", str(folder))
        yield folder


@pytest.fixture(scope="session")
def driver_libraries(tmp_path_factory):
    folder = tmp_path_factory.mktemp("driver")
    driver.build(folder)
    return folder


@pytest.fixture
def stand_in(driver_libraries, tmp_path):
    """A stand-in for NVIDIA's driver. A new process sees it when given `stand_in.environment()`."""
    return driver.StandIn(driver_libraries, tmp_path)


@pytest.fixture
def without_torch(tmp_path_factory, monkeypatch):
    """The processes that a test starts cannot import PyTorch, as on a machine that lacks it."""
    folder = tmp_path_factory.mktemp("site")
    (folder / "sitecustomize.py").write_text(WITHOUT_TORCH)
    monkeypatch.setenv("PYTHONPATH", str(folder), prepend=os.pathsep)


@pytest.fixture(params=list(ENGINES))
def engine(request):
    """Each engine in turn. Parametrize "engine" to choose fewer."""
    return request.param


@pytest.fixture
def run(engine):
    """Runs NumPy arrays on `engine`: on a GPU that has it, else in the simulator, and plainly for "cpu".

    `run(tt.matmul, a, b)` makes an array call, and `run.module(tvm.build(f, target=run.target), a, b, c)`
    calls a module. Where a test needs `run.launches`, it makes its own `Runner(engine, simulate=True)`.
    """
    return Runner(engine)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Deal the cases marked `rotate_engines` out to the GPU engines, and leave their repeats to `-m long`."""
    cases = {}
    for item in items:
        params = item.callspec.params if hasattr(item, "callspec") else {}
        if item.get_closest_marker("rotate_engines") and "engine" in params:
            engine = params["engine"]
            if engine != "cpu" and not item.get_closest_marker("long"):
                others = tuple(part for part in item.callspec.id.split("-") if part != engine)
                cases.setdefault((item.path, item.originalname, others), []).append(item)
    for turn, repeats in enumerate(cases.values()):
        for n, item in enumerate(repeats):
            if n != turn % len(repeats):
                item.add_marker("long")


def pytest_collection_finish():
    """What is imported by now stays for good, and each full garbage collection would walk all of it."""
    gc.freeze()
