import pytest
import tvm
from tvm.script import tirx as T

import tvm_tile  # noqa: F401  (It notes each build's architecture.)


@pytest.fixture(scope="session")
def build():
    """Builds, for an architecture, one kernel with shared memory and one whose block size varies."""

    @T.prim_func(s_tir=True)
    def pair(a: T.handle, B: T.Buffer((128,), "float32")):
        n = T.int32()
        A = T.match_buffer(a, (n, 128), "float32")
        for b in T.thread_binding(1, "blockIdx.x"):
            with T.sblock():
                dynamic = T.sblock_alloc_buffer((128,), "float32", scope="shared.dyn")
                for y in T.thread_binding(2, "threadIdx.y"):
                    for x in T.thread_binding(64, "threadIdx.x"):
                        dynamic[y * 64 + x] = A[b, x]
                        for k in range(n):
                            dynamic[y * 64 + x] += A[k, x] * A[k, y]
                for y in T.thread_binding(2, "threadIdx.y"):
                    for x in T.thread_binding(64, "threadIdx.x"):
                        B[y * 64 + x] = dynamic[127 - x]
        for i in T.thread_binding(n, "threadIdx.x"):
            A[i, 0] = B[0]

    return lambda arch, how=tvm.build: how(pair, target={"kind": "cuda", "arch": arch})
