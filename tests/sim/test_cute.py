"""Fragment layouts and swizzles against those of CuTe, whose headers are in TVM's wheel."""

import re
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest
import tvm

from tests.sim.cuda import run
from tests.sim.references import product, whole_numbers
from tvm_tile.sim.instructions.fragments import layout
from tvm_tile.sim.layouts import descriptor_chunks
from tvm_tile.sim.scalar_types import DTYPES
from tvm_tile.toolchain.wheels import wheel_path

pytestmark = [pytest.mark.slow, pytest.mark.skipif(not shutil.which("g++"), reason="needs g++")]
Layouts = dict[str, np.ndarray]


@pytest.fixture(scope="module")
def cute(tmp_path_factory: pytest.TempPathFactory) -> Layouts:
    program = tmp_path_factory.mktemp("cute") / "layouts"
    includes = [
        Path(tvm.__file__).parent / "3rdparty/cutlass/include",
        wheel_path("nvidia-cuda-runtime", "include"),
        wheel_path("nvidia-cuda-cccl", "include/cccl"),
    ]
    source = Path(__file__).with_name("cute_layouts.cpp")
    subprocess.run(
        ["g++", "-std=c++17", "-w", *(f"-I{path}" for path in includes), source, "-o", program], check=True
    )
    printed = subprocess.run([program], check=True, capture_output=True, text=True).stdout
    return {
        name: np.array(row.split(), int) for name, row in re.findall(r"(?m)^([\w.]+)((?: -?\d+)+)", printed)
    }


def registers(name: str, count: int) -> str:
    return "{" + ", ".join(f"{name}{i}" for i in range(count)) + "}"


def run_on_registers(instruction: str, setup: str = "", **fragments: np.ndarray) -> None:
    """A fragment has a row of values for each lane, loaded before the instruction and stored after."""
    before, after = [], []
    for i, (name, values) in enumerate(fragments.items()):
        size = max(values.itemsize, 4)
        count = values[0].nbytes // size
        before.append(f".reg .b{8 * size} {name}<{count}>;")
        before += [f"ld.b{8 * size} {name}{j}, [%{i} + {size * j}];" for j in range(count)]
        after += [f"st.b{8 * size} [%{i} + {size * j}], {name}{j};" for j in range(count)]
        instruction = instruction.replace(f"<{name}>", registers(name, count))
    rows = ", ".join(f'"l"({name} + t * {values[0].nbytes})' for name, values in fragments.items())
    text = " ".join([*before, instruction.replace("ROW", f"%{len(fragments)}"), *after])
    body = f'{setup} PTX("{{ {text} }}" :: {rows}, "r"(at(s + 4 * t)) : "memory");'
    run(body, *fragments.values(), parameters=", ".join(f"char* {name}" for name in fragments), block=32)


@pytest.mark.parametrize(
    "name",
    [
        "m16n8k16.f32.f16",
        "m16n8k16.f16.f16",
        "m16n8k8.f32.bf16",
        "m16n8k4.f32.tf32",
        "m16n8k8.f32.tf32",
        "m8n8k16.s32.s8",
        "m16n8k16.s32.s8",
        "m16n8k32.s32.s8",
        "m16n8k32.f32.e4m3",
        "m8n8k4.f64.f64",
    ],
)
def test_mma(cute: Layouts, name: str) -> None:
    shape, out, type_ = name.split(".")
    m, n, k = map(int, re.findall(r"\d+", shape))
    a, b, c = (
        whole_numbers(*x)
        for x in (((m, k), DTYPES[type_], 1), ((n, k), DTYPES[type_]), ((m, n), DTYPES[out]))
    )
    # CuTe numbers a matrix's elements by column.
    p, q, r = (
        x.ravel("F")[cute[f"{name}.{part}"]].reshape(32, -1) for x, part in ((a, "a"), (b, "b"), (c, "c"))
    )
    opcode = f"mma.sync.aligned.{shape}.row.col.{out}.{type_}.{type_}.{out}"
    run_on_registers(f"{opcode} <z>, <x>, <y>, <z>;", x=p, y=q, z=r)
    np.testing.assert_array_equal(r.ravel(), (product(a, b.T) + c).ravel("F")[cute[f"{name}.c"]])


@pytest.mark.parametrize("form", ["x4", "x4.trans", "x2.trans"])
def test_ldmatrix(cute: Layouts, form: str) -> None:
    expected = cute[f"ldmatrix.{form}"].reshape(32, -1)[:, ::16] // 16  # CuTe counts bits
    found = np.zeros(expected.shape, "u2")
    fill = "for (int i = t; i < 256; i += 32) ((short*)s)[i] = i; __syncwarp();"
    run_on_registers(f"ldmatrix.sync.aligned.m8n8.{form}.shared.b16 <x>, [ROW];", fill, x=found)
    np.testing.assert_array_equal(found, expected)


@pytest.mark.parametrize("form", ["x4", "x4.trans"])
def test_stmatrix(cute: Layouts, form: str) -> None:
    places, found = (
        (cute[f"stmatrix.{form}"].reshape(32, -1)[:, ::16] // 16).astype("u2"),
        np.zeros((32, 8), "u2"),
    )
    store = f"stmatrix.sync.aligned.m8n8.{form}.shared.b16 [ROW], <x>;"
    run_on_registers(f"{store} bar.warp.sync -1; ld.shared.v4.b32 <y>, [ROW];", x=places, y=found)
    np.testing.assert_array_equal(found.ravel(), np.arange(256))


@pytest.mark.parametrize(
    ("type_", "columns", "role"), [("f32", 48, "c"), ("f16", 16, "a"), ("tf32", 8, "a"), ("s8", 32, "a")]
)
def test_wgmma_registers(cute: Layouts, type_: str, columns: int, role: str) -> None:
    ours = layout(16, columns, type_, role)
    row, column = np.divmod(ours.positions.reshape(ours.registers, 32, -1).swapaxes(0, 1), columns)
    by_warp = [column * 64 + row + 16 * warp for warp in range(4)]
    np.testing.assert_array_equal(np.ravel(by_warp), cute[f"wgmma.{type_}"])


@pytest.mark.parametrize("major", ["k", "mn"])
@pytest.mark.parametrize("swizzle", ["plain", "32", "64", "128"])
def test_wgmma_descriptors(cute: Layouts, major: str, swizzle: str) -> None:
    descriptor, expected = np.split(cute[f"{major}.{swizzle}"], [1])
    chunks = descriptor_chunks(descriptor, 128, transposed=major == "mn")[0]
    elements = (chunks[..., None] + np.arange(0, 16, 2)).reshape(len(chunks), -1)
    np.testing.assert_array_equal((elements.T if major == "mn" else elements).ravel(), expected)
