"""The order of the package's imports, read from its syntax, so that those inside functions count too."""

import ast
import os
from importlib.util import resolve_name
from pathlib import Path

PACKAGE = Path(__file__).parents[1] / "tvm_tile"

# A part imports from the rows above its own. The parts in one row know nothing of each other.
ORDER = [
    ["_versions", "activations", "display", "dlpack", "ir", "process"],
    ["thread_pool", "toolchain"],
    ["ops", "sim"],
    ["tile"],
    ["kernel"],
    ["engines"],
    ["lowering"],
    ["schedules"],
    ["runtime", "tensorizer"],
    ["tuning"],
    ["patches"],
    ["__init__"],
    ["torch", "plot"],
    ["relax", "transformers"],
    ["cli"],
]
RANK = {part: rank for rank, row in enumerate(ORDER) for part in row}


def modules():
    """Each module's path below the package, such as `("engines", "cpu", "engine")`, and its file."""
    for folder, _, names in os.walk(PACKAGE, followlinks=True):  # `schedules` is a link.
        for file in (Path(folder, name) for name in names if name.endswith(".py")):
            yield file.relative_to(PACKAGE).with_suffix("").parts, file


def imported_names(node, package):
    if isinstance(node, ast.Import):
        return [alias.name for alias in node.names]
    if isinstance(node, ast.ImportFrom):
        module = resolve_name("." * node.level + (node.module or ""), package)
        return [f"{module}.{alias.name}" for alias in node.names]
    return []


def read_imports():
    """The importer's path, the imported name's path and the place, for each import within the package."""
    for importer, file in modules():
        package = ".".join(["tvm_tile", *importer[:-1]])
        for node in ast.walk(ast.parse(file.read_text())):
            for name in imported_names(node, package):
                top, *imported = name.split(".")
                if top != "tvm_tile":
                    continue
                if not imported or imported[0] not in RANK:
                    imported = ["__init__", *imported]
                yield importer, tuple(imported), f"{file.relative_to(PACKAGE)}:{node.lineno} imports {name}"


IMPORTS = list(read_imports())


def test_every_part_has_a_rank():
    assert {path[0] for path, _ in modules()} == set(RANK)


def test_imports_point_one_way():
    upwards = [
        where
        for importer, imported, where in IMPORTS
        if importer[0] != imported[0] and RANK[imported[0]] >= RANK[importer[0]]
    ]
    assert upwards == []


def test_neither_back_end_imports_the_other():
    back_ends = {("engines", "cpu"), ("engines", "cuda")}
    across = [where for importer, imported, where in IMPORTS if {importer[:2], imported[:2]} == back_ends]
    assert across == []


def test_the_simulator_shares_no_code_with_the_compiler():
    """It reads a module's PTX through the toolchain, and only the runtime and what follows call it."""
    allowed = {"sim", "toolchain", "process", "dlpack"}
    shared = [
        where
        for importer, imported, where in IMPORTS
        if (importer[0] == "sim" and imported[0] not in allowed)
        or (imported[0] == "sim" and RANK["sim"] < RANK[importer[0]] < RANK["runtime"])
    ]
    assert shared == []
