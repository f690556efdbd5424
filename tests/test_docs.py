"""The manual's examples run, its links lead somewhere, and its table of dtypes is true."""

import os
import re
import subprocess
import sys
from contextlib import suppress
from itertools import product
from pathlib import Path

import numpy as np
import pytest

import tvm_tile as tt
from tvm_tile.engines import ENGINES, Unsupported
from tvm_tile.runtime import Runner, trace
from tvm_tile.runtime.arrays.dtypes import ITEMSIZES

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
OPTIONAL = ("torch", "transformers", "triton")
"""Packages that the `test` extra lacks."""


def code_of(page):
    """A page's Python blocks, each on its own lines, so that a traceback gives the page's line numbers."""
    lines, indent = [], None
    for line in page.read_text().splitlines():
        is_fence = line.lstrip().startswith("```")
        lines.append("" if is_fence or indent is None else line[indent:])
        if is_fence:
            indent = line.index("`") if line.strip() == "```python" else None
    return "\n".join(lines)


def by_name(pages):
    return pytest.mark.parametrize("page", pages, ids=lambda page: page.name)


@pytest.mark.slow
@by_name([page for page in PAGES if code_of(page).strip()])
def test_examples_run(page, tmp_path, request, monkeypatch):
    code = code_of(page)
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join([str(ROOT), *sys.path]))
    if "torch" not in code:
        request.getfixturevalue("without_torch")
    for package in OPTIONAL:
        if re.search(rf"^\s*(from|import) .*\b{package}\b", code, re.MULTILINE):
            pytest.importorskip(package)
    # TVMScript reads its source from a file. A process of its own keeps a page's ops and engines apart.
    script = tmp_path / "page.py"
    script.write_text(code)
    done = subprocess.run([sys.executable, script], cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


def test_code_keeps_its_line_numbers(tmp_path):
    page = tmp_path / "page.md"
    page.write_text("text\n```python\na = 1\n```\n```sh\nls\n```\n- item\n  ```python\n  b = 2\n  ```\n")
    assert {n: line for n, line in enumerate(code_of(page).splitlines(), 1) if line} == {
        3: "a = 1",
        10: "b = 2",
    }


@by_name([*PAGES, *sorted(ROOT.glob("tutorials/*.ipynb"))])
def test_links_lead_somewhere(page):
    prose = re.sub(r"```.*?```|`[^`\n]*`", "", page.read_text(), flags=re.DOTALL)
    for path, anchor in re.findall(r"\[[^\[\]]+\]\(([\w./-]*)(?:#([\w-]+))?\)", prose):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", each).lower().replace(" ", "-") for each in headings]


def test_the_readme_lists_every_page():
    readme = PAGES[0].read_text()
    assert [page.name for page in PAGES[1:] if f"(docs/{page.name})" not in readme] == []


CALLS = {
    "matmul": lambda x: (x, x),
    "grouped_matmul": lambda x: (x[0, 0], x[0], np.array([0, 64])),
    "conv": lambda x: (x.reshape(1, 16, 16, 16), x.reshape(16, 16, 4, 4)),
    "attention": lambda x: (x, x, x),
    "reduce": lambda x: (x, "sum"),
    "softmax": lambda x: (x,),
    "rms_norm": lambda x: (x,),
    "layer_norm": lambda x: (x,),
    "topk": lambda x: (x, 2),
}


def documented_engines(name):
    """For each dtype in the reference's rows for a call, the engines that they mark."""
    section = (ROOT / "docs/reference.md").read_text().split("## Dtypes")[1]
    head, _, *rows = (
        [cell.strip().replace("`", "") for cell in line.split("|")[1:-1]]
        for line in section.splitlines()
        if line.startswith("|")
    )
    return {
        dtype: {engine for engine, mark in zip(head[2:], marks, strict=True) if mark}
        for calls, dtypes, *marks in rows
        if name in calls.split(", ")
        for dtype in dtypes.split(", ")
    }


@pytest.mark.slow
@pytest.mark.parametrize("name", CALLS)
def test_the_table_of_dtypes(name):
    found = {}
    for dtype, engine in product(ITEMSIZES, ENGINES):
        target = Runner(engine, "sm_90a", simulate=True).target
        with suppress(Unsupported, TypeError):
            trace(target, getattr(tt, name), *CALLS[name](np.zeros((1, 1, 64, 64), dtype)), engine=engine)
            found.setdefault(dtype, set()).add(engine)
    assert found == documented_engines(name)
