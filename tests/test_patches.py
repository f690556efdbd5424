"""`tvm_tile.patches` lists all that the package changes, and those that rest on TVM's internals hold."""

import importlib.util
import json
import re
import threading
from fnmatch import fnmatchcase
from pathlib import Path

import numpy as np
import pytest
import tvm
from tvm.script import tirx as T

from tests import process_state
from tests.runtime.processes import in_process
from tvm_tile.patches import AT_IMPORT, PATCHES
from tvm_tile.runtime.cache import objects
from tvm_tile.runtime.openmp import on_torch_threads
from tvm_tile.toolchain.serialised import PackedImports


def test_the_manual_has_the_same_list():
    page = (Path(__file__).parents[1] / "docs/patches.md").read_text()
    rows = re.findall(r"(?m)^\| (.*) \| (.*) \| (.*) \|$", page)[1:]
    assert rows == [(patch.name, patch.when, patch.reason) for patch in PATCHES]
    assert len(re.findall(r"\S*\w\S*", page)) < 350
    assert all(importlib.util.find_spec(f"tvm_tile.{patch.module}") for patch in PATCHES)


def test_nothing_else_changes(tmp_path, monkeypatch):
    for name in "TVM_NUM_THREADS", "OMP_NUM_THREADS", "TVM_BIND_THREADS":
        monkeypatch.delenv(name, raising=False)
    found = json.loads(in_process(process_state.main, TVM_TILE_CACHE_DIR=tmp_path))
    at_import = [each for patch in PATCHES if patch.when == AT_IMPORT for each in patch.changes]
    later = [each for patch in PATCHES if patch.when != AT_IMPORT for each in patch.changes]

    def unlisted(changes, patterns):
        return [name for name in changes if not any(fnmatchcase(name, each) for each in patterns)]

    assert unlisted(found["import"], at_import) == []
    assert unlisted(found["use"], at_import + later) == []
    seen = found["import"] + found["use"]
    stale = [each for each in at_import + later if not any(fnmatchcase(name, each) for name in seen)]
    assert [each for each in stale if "tvm_runtime_cuda" not in each] == []  # That needs a driver.


def test_only_renamed_object_code_runs_on_the_threads_of_torch():
    torch = pytest.importorskip("torch")

    @T.prim_func(s_tir=True)
    def main(Threads: T.Buffer((6,), "uint64")):
        for i in T.parallel(6):
            Threads[i] = T.call_extern("uint64", "pthread_self")

    def threads(code):
        found = np.zeros(6, "uint64")
        objects.load(code)["main"](found)
        return set(found.tolist())

    code, previous = objects.save(tvm.tirx.build(main, "llvm")), torch.get_num_threads()
    torch.set_num_threads(3)
    try:
        borrowed = threads(on_torch_threads(code))
    finally:
        torch.set_num_threads(previous)
    assert len(borrowed) == 3
    assert borrowed & threads(code) <= {threading.get_ident()}


def test_packed_imports_are_read_and_written_as_tvm_does():
    @T.prim_func(s_tir=True)
    def cuda(A: T.Buffer((64,), "float32"), x: T.float32):
        for i in T.thread_binding(64, "threadIdx.x"):
            A[i] = x

    module = tvm.tirx.build(cuda, {"kind": "cuda", "arch": "sm_80"})
    packed = PackedImports.of(module)
    assert bytes(packed) == tvm.get_global_func("runtime.ModulePackImportsToTensor")(module).numpy().tobytes()
    (signature,) = packed.signatures.values()
    assert (signature.arguments, signature.launch_tags) == (2, ("threadIdx.x",))
