"""The tutorials run from top to bottom, and are committed with their outputs."""

import re
from copy import deepcopy
from pathlib import Path

import nbformat
import pytest
from jupyter_client import AsyncKernelManager
from nbclient import NotebookClient

ROOT = Path(__file__).parent.parent
each_notebook = pytest.mark.parametrize(
    "path", sorted(ROOT.glob("tutorials/*.ipynb")), ids=lambda path: path.stem
)


def code_cells(notebook):
    return [cell for cell in notebook.cells if cell.cell_type == "code"]


def kinds_of_output(cell):
    """Whether a cell prints, and the formats of what it shows. Warnings depend on the machine."""
    shown = (each for each in cell.outputs if each.get("name") != "stderr")
    return {kind for each in shown for kind in each.get("data", [each.output_type])}


def skip_without_its_model(cells):
    for name in re.findall(r'^MODEL = "(.*)"', "\n".join(cell.source for cell in cells), re.MULTILINE):
        try:
            pytest.importorskip("transformers").AutoConfig.from_pretrained(name)
        except OSError:
            pytest.skip(f"{name} cannot be downloaded")


def execute(notebook, tmp_path_factory):
    # Sockets in a folder, as parallel tests would race for ports.
    kernel = AsyncKernelManager(transport="ipc", ip=str(tmp_path_factory.mktemp("ipc") / "kernel"))
    NotebookClient(notebook, km=kernel).execute(cwd=ROOT, cleanup_kc=True)


@pytest.mark.long
@pytest.mark.usefixtures("without_torch")
@pytest.mark.parametrize("path", sorted(ROOT.glob("tutorials/[1-5]*.ipynb")), ids=lambda path: path.stem)
def test_those_that_use_a_gpu_run_on_a_t4(path, stand_in, tmp_path_factory, monkeypatch):
    for name, value in stand_in.environment(75).items():
        monkeypatch.setenv(name, value)
    execute(nbformat.read(path, as_version=4), tmp_path_factory)
    assert stand_in.events("launch") and not stand_in.events("fault")


@pytest.mark.slow
@each_notebook
@pytest.mark.parametrize("times", [1, pytest.param(2, marks=pytest.mark.long)], ids=["once", "twice"])
def test_every_cell_runs(path, times, tmp_path_factory, monkeypatch, request):
    if "torch" not in path.read_text():
        request.getfixturevalue("without_torch")
    notebook = nbformat.read(path, as_version=4)
    saved = code_cells(notebook)
    skip_without_its_model(saved)
    monkeypatch.setenv("OMP_NUM_THREADS", "1")  # PyTorch's threads crawl when other tests share the cores.
    notebook.cells = [deepcopy(cell) for cell in saved for _ in range(times)]
    execute(notebook, tmp_path_factory)
    for cell, again in zip(saved, notebook.cells[times - 1 :: times], strict=True):
        assert kinds_of_output(again) == kinds_of_output(cell), cell.source


@each_notebook
def test_saved_from_one_clean_run(path):
    cells = code_cells(nbformat.read(path, as_version=4))
    assert [cell.execution_count for cell in cells] == list(range(1, len(cells) + 1))
    outputs = [each for cell in cells for each in cell.outputs]
    assert outputs and not [
        each for each in outputs if each.output_type == "error" or each.get("name") == "stderr"
    ]
    assert path.stat().st_size < 200_000


def test_flash_attention_is_one_page_and_the_same_in_the_manual():
    notebook = nbformat.read(ROOT / "tutorials/3_flash_attention.ipynb", as_version=4)
    (source,) = (
        cell.source for cell in code_cells(notebook) if cell.source.startswith("def flash_attention")
    )
    assert len(source.splitlines()) <= 40
    assert source in (ROOT / "docs/tiles.md").read_text()
