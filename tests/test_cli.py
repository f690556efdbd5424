"""The `tvm-tile` command."""

import os
import subprocess
import sys

import numpy as np
import pytest

import tvm_tile
import tvm_tile_command
from tests.runtime.processes import python
from tvm_tile.cli import main
from tvm_tile.engines import ENGINES
from tvm_tile.runtime import Runner
from tvm_tile.runtime.cache.kernels import STORE

pytestmark = pytest.mark.usefixtures("without_torch")

WRONG_FILE = """
import tvm_tile as tt
from tvm.script import tirx as T
@T.prim_func(s_tir=True)
def f(A: T.Buffer((8,4),"float16"),B: T.Buffer((5,4),"float16"),C: T.Buffer((8,4),"float16")):
    T.tt.matmul(A,B,C)
"""
USERS_FILE = """
from tvm.script import tirx as T

@T.prim_func(s_tir=True)
def rows(X: T.Buffer((8, 64), "float32"), Y: T.Buffer((8,), "float32")):
    T.tt.reduce(X, Y, "sum", axis=1)

@T.prim_func(s_tir=True)
def columns(X: T.Buffer((8, 64), "float32"), Y: T.Buffer((64,), "float32")):
    T.tt.reduce(X, Y, "max", axis=0)
"""


@pytest.fixture
def users_file(tmp_path):
    path = tmp_path / "kernels.py"
    path.write_text(USERS_FILE)
    return path


def test_help_lists_every_op_without_loading_tvm():
    code = "import tvm_tile_command as c, sys; sys.modules['tvm'] = None; c.main(['export', '--help'])"
    words = python(code).replace("(", " ").replace(")", " ").replace(",", " ").split()
    ops = [name for name in tvm_tile.__all__ if hasattr(getattr(tvm_tile, name), "array_call")]
    ops = [name for name in ops if callable(getattr(tvm_tile, name))]
    assert list(tvm_tile_command.OPS) == ops and set(ops) <= set(words)
    assert list(tvm_tile_command.ENGINES) == list(ENGINES)


def test_export_says_that_it_needs_a_linker(monkeypatch, tmp_path, capsys):
    for name in "PATH", "CXX", "CC":
        monkeypatch.setenv(name, "")
    with pytest.raises(SystemExit):
        main(["export", "matmul", "8x8", "8x8", "-o", str(tmp_path / "m.so")])
    assert "install g++" in capsys.readouterr().err


def test_a_script_that_misuses_an_op_ends_with_the_cause(tmp_path):
    path = tmp_path / "wrong.py"
    path.write_text(WRONG_FILE)
    # TVM shows the error by itself if it sees that pytest is running.
    environment = {name: value for name, value in os.environ.items() if name != "PYTEST_CURRENT_TEST"}
    for command in ([path], ["-m", "tvm_tile.cli", "report", path]):
        done = subprocess.run([sys.executable, *command], env=environment, capture_output=True, text=True)
        assert done.returncode and done.stderr.count("A and B differ in their inner size") == 1


def test_demo(capsys):
    assert main(["demo"]) == 0
    output = capsys.readouterr().out
    assert output.count('engine="wmma")') == 2
    assert "sch.tensorize" in output and "wmma_sync_16x16x16" in output
    assert output.count(f"Ran on {Runner('wmma')}.") == 2


@pytest.mark.parametrize("value", [0, np.nan])
def test_the_demo_fails_on_a_wrong_result(monkeypatch, capsys, value):
    monkeypatch.setattr(Runner, "module", lambda self, module, *arrays: arrays[-1].fill(value))
    assert main(["demo"]) == 1
    assert "WRONG" in capsys.readouterr().out


def test_report_of_an_op(capsys):
    arguments = [
        "report",
        "attention",
        *["1x2x512x32"] * 3,
        "causal=True",
        "mask=512x512:bool",
        "--engine",
        "mma",
    ]
    assert main([*arguments, "--arch", "sm_86"]) == 0
    table = capsys.readouterr().out
    assert table.startswith("sm_86") and "HMMA" in table
    main([*arguments, "--arch", "sm_86", "--show", "ptx"])
    assert "mma.sync" in capsys.readouterr().out


def test_report_of_a_file(capsys, users_file):
    assert main(["report", f"{users_file}:columns"]) == 0
    table = capsys.readouterr().out
    assert "columns" in table and "rows" not in table


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("report product 4x4 4x4", "nor one of the ops"),
        ("report matmul 4x4 5x4", "inner size"),
        ("report matmul 4x4 four", "'four' is neither a shape"),
        ("report matmul 4x4 4x4 --engine wgmma --arch sm_80", "'wgmma' cannot"),
        ("report missing.py", "missing.py"),
        ("export matmul 4x4 4x4 -o missing/matmul.so", "no folder missing"),
    ],
)
def test_mistakes_are_one_line(capsys, arguments, message):
    with pytest.raises(SystemExit) as stop:
        main(arguments.split())
    assert stop.value.code == 2 and message in capsys.readouterr().err


def test_exported_libraries_need_only_tvms_runtime(tmp_path, users_file):
    for arguments in (
        f"matmul 8x8 8x8 --dtype float32 -o {tmp_path}/op.so",
        f"{users_file} -o {tmp_path}/file.so",
    ):
        assert main(["export", *arguments.split(), "--engine", "cpu"]) == 0
    script = """
        sys.modules["tvm_tile"] = None
        import numpy as np, tvm
        assert tvm.get_global_func("target.build.llvm", allow_missing=True) is None
        x = np.arange(512, dtype="float32").reshape(8, 64) % 11
        c, y = np.empty((8, 5), "float32"), np.empty(64, "float32")
        b = np.ones((64, 5), "float32")
        tvm.runtime.load_module("./op.so")["matmul"](x, b, c)
        tvm.runtime.load_module("./file.so")["columns"](x, y)
        print((c == x @ b).all(), (y == x.max(0)).all())
    """
    assert python(script, cwd=tmp_path, TVM_USE_RUNTIME_LIB=1).split() == ["True", "True"]


def test_cache(capsys, tmp_path, monkeypatch):
    monkeypatch.setenv("TVM_TILE_CACHE_DIR", str(tmp_path))
    STORE.write("key", b"code")
    main(["cache"])
    main(["cache", "--clear"])
    before, after = capsys.readouterr().out.splitlines()
    assert "1 kernels" in before and "0 kernels" in after
