import os

import pytest
from tvm.support import nvcc

from tvm_tile.toolchain import CompileError, compile_cuda, disassemble, headers
from tvm_tile.toolchain.wheels import wheel_path

SOURCE = """#include <cuda.h>
#include <mma.h>
extern "C" __global__ void kernel(half* x, float* y, const __grid_constant__ CUtensorMap map, int64_t n) {
  y[threadIdx.x] = n ? tanhf(x[0] * x[1]) / y[n] : -INFINITY;
  __asm__ __volatile__("prefetch.global.L2 [%0];" :: "l"(y));
}
"""


def test_one_compile_gives_ptx_cubin_and_log():
    before = dict(os.environ)
    compiled = compile_cuda(SOURCE, "sm_90a")
    assert ".target sm_90a" in compiled.ptx and "tanh.approx" in compiled.ptx and "\0" not in compiled.ptx
    assert compiled.cubin.startswith(b"\x7fELF")
    assert "registers" in compiled.log and "warning" not in compiled.log.lower()
    assert compile_cuda(SOURCE, "sm_90a") is compiled
    assert dict(os.environ) == before


def test_the_code_is_what_tvm_itself_compiles(monkeypatch):
    pytest.importorskip("cuda.bindings")
    monkeypatch.setattr(nvcc, "find_cuda_path", lambda: str(wheel_path("nvidia-cuda-runtime", "")))
    cccl = wheel_path("nvidia-cuda-cccl", "include/cccl")
    theirs = nvcc.compile_cuda(SOURCE, "cubin", "sm_90a", [f"-I{cccl}"])
    assert disassemble(compile_cuda(SOURCE, "sm_90a").cubin) == disassemble(theirs)


def test_precompiled_headers_change_nothing_and_leave_nothing_here(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(headers, "_numbers", {"unrelated": 0})
    monkeypatch.setattr(headers, "_folder", lambda process_id: tmp_path / "headers")
    plain, precompiling, reusing = (compile_cuda(f"{SOURCE}// {i}", "sm_80") for i in range(3))
    assert plain.cubin == precompiling.cubin == reusing.cubin
    assert [path.name for path in tmp_path.iterdir()] == ["headers"]
    assert len(list(tmp_path.rglob("*.pch"))) == 1


@pytest.mark.parametrize(
    "opening, is_kept",
    [
        ("using cuda::std::is_same_v;", False),
        ("using cuda::std::is_same_v; static_assert(cuda::std::rank_v<int[2]> == 1);", True),
        ("using cuda::std::is_same_v; namespace cuda { static_assert(std::rank_v<int[2]> == 1); }", True),
    ],
)
def test_all_type_traits_are_parsed_only_for_a_source_that_may_use_them(opening, is_kept):
    source = f"#include <cuda/std/type_traits>\n{opening}\nstatic_assert(is_same_v<int, int>);"
    assert ("type_traits" in headers.without_needless_includes(source)) == is_kept
    compile_cuda(source, "sm_80")


def test_an_error_gives_the_line_in_the_source():
    with pytest.raises(CompileError, match=r'tvm_kernels\.cu\(4\): error: identifier "tanhg"'):
        compile_cuda(SOURCE.replace("tanhf", "tanhg"), "sm_80")


def test_the_environment_variables_of_tvm_apply(monkeypatch):
    source = 'extern "C" __global__ void kernel(float* x) { x[0] *= x[1]; }'
    assert ".ftz" in compile_cuda(source, "sm_80").ptx
    monkeypatch.setenv("TVM_CUDA_NVRTC_EXTRA_OPTS", "--ftz=false")
    assert ".ftz" not in compile_cuda(source, "sm_80").ptx


@pytest.mark.parametrize(
    ("arch", "error", "message"),
    [
        ("80", ValueError, "such as 'sm_80'"),
        ("sm_80 -G", ValueError, "such as 'sm_80'"),
        ("sm_50", ValueError, "cannot compile for sm_50"),
        ("sm_999", CompileError, "could not compile for sm_999"),
    ],
)
def test_a_bad_architecture(arch, error, message):
    with pytest.raises(error, match=message):
        compile_cuda("", arch)
