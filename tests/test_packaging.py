"""Installed copies of the package run the demo with nothing of the checkout or of a CUDA toolkit."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.runtime.processes import python

ROOT = Path(__file__).parents[1]
# What the console script does, and then where the package and NVRTC's headers came from.
DEMO = """
from importlib.metadata import distributions
(package,) = distributions(name="tvm-tile", path=[sys.argv[1]])
assert package.entry_points["tvm-tile"].load()(["demo"]) == 0
from tvm_tile.toolchain.options import compile_options
assert all(flag[2:].startswith(sys.prefix) for flag in compile_options() if flag.startswith("-I"))
modules = [each for name, each in sys.modules.items() if name.startswith("tvm_tile")]
assert all(each.__file__.startswith(sys.argv[1]) for each in modules)
"""


def pip(*arguments):
    options = "--quiet", "--no-deps", "--no-build-isolation", "--no-index"
    subprocess.run([sys.executable, "-m", "pip", *arguments, *options], check=True)


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    """A repository that holds the working tree's package."""
    folder = tmp_path_factory.mktemp("source")
    for name in ("tvm_tile", "schedules"):
        shutil.copytree(
            ROOT / name, folder / name, symlinks=True, ignore=shutil.ignore_patterns("__pycache__")
        )
    for name in ("tvm_tile_command.py", "pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, folder)
    identity = "-c", "user.name=test", "-c", "user.email=test@example.com", "-c", "commit.gpgsign=false"
    for command in (["init"], ["add", "."], ["commit", "-m", "Snapshot"]):
        subprocess.run(["git", *identity, *command], cwd=folder, check=True, capture_output=True)
    return folder


@pytest.mark.slow
@pytest.mark.parametrize("route", ["wheel", "git"])
def test_an_installed_copy_runs_the_demo(source, tmp_path, route):
    requirement, site = f"git+file://{source}", tmp_path / "site"
    if route == "wheel":
        pip("wheel", source, "--wheel-dir", tmp_path)
        (requirement,) = tmp_path.glob("*.whl")
    pip("install", requirement, "--target", site, "--no-compile")
    assert {each.name.partition("-")[0] for each in site.iterdir()} == {
        "bin",
        "tvm_tile",
        "tvm_tile_command.py",
    }
    assert (site / "tvm_tile" / "py.typed").exists() and (site / "bin" / "tvm-tile").exists()

    nowhere = {"PATH": "", "CUDA_PATH": tmp_path / "none", "CUDA_HOME": tmp_path / "none"}
    assert "Both agree with NumPy." in python(DEMO, site, cwd=tmp_path, PYTHONPATH=site, **nowhere)
