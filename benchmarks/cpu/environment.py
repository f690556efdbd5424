"""Give every library the same threads and the same instructions. Call these before importing any of them."""

import ctypes
import os
import subprocess
import tempfile
from pathlib import Path


def use_threads(count: int) -> None:
    for name in ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS", "TVM_NUM_THREADS"):
        os.environ[name] = str(count)
    os.environ.pop("OPENBLAS_CORETYPE", None)


def hold_to_avx2() -> None:
    os.environ.update(
        TVM_TILE_MCPU="haswell",
        OPENBLAS_CORETYPE="Haswell",
        NPY_DISABLE_CPU_FEATURES="X86_V4 AVX512_ICL AVX512_SPR",
        ATEN_CPU_CAPABILITY="avx2",
        ONEDNN_MAX_CPU_ISA="AVX2",
        MKL_ENABLE_INSTRUCTIONS="AVX2",
    )
    _load_onnx_runtime_without_avx512()


def _load_onnx_runtime_without_avx512() -> None:
    """It has no such setting, so this process's CPUID answers as an AVX2 core while it picks its kernels."""
    with tempfile.TemporaryDirectory() as folder:
        library = Path(folder, "hide_avx512.so")
        source = Path(__file__).with_name("hide_avx512.c")
        subprocess.run(["cc", "-O1", "-shared", "-fPIC", source, "-o", library], check=True)
        cpuid = ctypes.CDLL(str(library))
    import numpy as np

    if cpuid.start_hiding() != 0:
        raise SystemExit("--avx2 needs CPUID faulting (cpuid_fault in /proc/cpuinfo) to hold ONNX Runtime")
    try:
        from . import onnx_peer

        ones = np.ones((8, 8), "float32")
        onnx_peer.one_node("MatMul", {"a": ones, "b": ones}, threads=1)()
    finally:
        answers = cpuid.stop_hiding()
    if answers == 0:
        raise SystemExit("ONNX Runtime had already chosen its kernels, and cannot be held to AVX2")
