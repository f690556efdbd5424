"""Each kernel here is right with its `FIX`, and must be caught without it."""

import re

import numpy as np
import pytest

from tests.sim.cuda import ptx_of, run
from tvm_tile import sim

SYNC, WARP_SYNC = "__syncthreads();", "__syncwarp();"
BARRIER = "__shared__ u64 bar; if (t == 0) init(&bar, {}); __syncthreads();"
COPY = 'copy16(s + 4 * t, x + 4 * t); DO("cp.async.commit_group;");'
BULK_LOAD = """PTX("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], 256, [%2];"
    :: "r"(at(s)), "l"(x), "r"(at(&bar)) : "memory");"""
BULK_STORE = """PTX("cp.async.bulk.global.shared::cta.bulk_group [%0], [%1], 256;"
    :: "l"(x), "r"(at(s)) : "memory");
    DO("cp.async.bulk.commit_group;");"""
BULK_WAIT, PROXY_FENCE = 'DO("cp.async.bulk.wait_group.read 0;");', 'DO("fence.proxy.async;");'
LOAD_TILE = """PTX("ldmatrix.sync.aligned.m8n8.x1.shared.b16 {%0}, [%1];"
    : "=r"(x[t]) : "r"(at(s + t / 32 * 32 + t % 8 * 4)));"""
REFILL = BARRIER.format(1) + "{}" + "if (t == 0) {{ expect(&bar, 256);" + BULK_LOAD + "}} wait(&bar, 0);"
V = "volatile int* v = s;"

# name: (body, FIX when right, FIX when wrong, kind of error)
CASES = {
    "read after write": (V + "v[t] = t; FIX x[t] = v[t ^ 32];", SYNC, WARP_SYNC, "race"),
    "read that runs first": (
        V + "v[t] = 0; __syncthreads(); if (t < 32) x[t] = v[t]; FIX if (t >= 32) v[t - 32] = t;",
        SYNC,
        "",
        "race",
    ),
    "lanes of a warp": (V + "v[t] = t; FIX x[t] = v[t ^ 1];", WARP_SYNC, "", "race"),
    "lanes outside the mask": (
        V + "v[t] = t; FIX x[t] = v[t ^ 16];",
        "__syncwarp(0x00FF00FF << (t & 8));",
        "__syncwarp(0xFFFF << (t & 16));",
        "race",
    ),
    "warp barriers in two branches": (
        V + 'if (t & 1) { v[t] = t; FIX } else { __syncwarp(); DO("fence.sc.cta;"); x[t] = v[t + 1]; }',
        WARP_SYNC,
        "",
        "race",
    ),
    "first lane overwrites a broadcast": (
        V + "v[t] = 1; __syncwarp(); x[t] = v[t & 32]; FIX if (t % 32 == 0) v[t] = 2;",
        WARP_SYNC,
        "",
        "race",
    ),
    "last lane overwrites a broadcast": (
        V + "v[t] = 1; __syncwarp(); x[t] = v[t | 31]; FIX if (t % 32 == 31) v[t] = 2;",
        WARP_SYNC,
        "",
        "race",
    ),
    "an earlier reader than the last": (
        V + "v[t] = 1; __syncthreads(); if (t < 32) x[t] = v[0]; FIX if (t == 32) v[0] = v[0] + 1;",
        SYNC,
        WARP_SYNC,
        "race",
    ),
    "two writers at once": (V + "v[0] = FIX;", "7", "t", "race"),
    "two writers in turn": (V + "v[t] = t; FIX v[t ^ 32] = t;", SYNC, "", "race"),
    "a byte within a vector": (
        "((int4*)s)[t] = {}; __syncthreads(); ((char*)s)[16 * t + 13] = 1;"
        "FIX ((int4*)x)[t] = ((int4*)s)[t ^ 1];",
        SYNC,
        'DO("");',
        "race",
    ),
    "matrix load after lanes' writes": (V + "v[t] = t; FIX" + LOAD_TILE, WARP_SYNC, "", "race"),
    "write after another warp's matrix load": (
        V + "v[t] = t; __syncwarp();" + LOAD_TILE + "v[FIX] = 0;",
        "t",
        "t ^ 32",
        "race",
    ),
    "atomic and plain": (
        V + "v[t] = 0; __syncthreads(); atomicAdd(s, 1); FIX x[t] = v[0];",
        SYNC,
        "",
        "race",
    ),
    "arrive does not wait": (
        V + "v[t] = 0; __syncthreads();"
        'if (t < 32) { v[t] = t; DO("bar.arrive 1, 64;"); } else { DO("bar.FIX 1, 64;"); x[t] = v[t - 32]; }',
        "sync",
        "arrive",
        "race",
    ),
    "write after the arrival": (
        BARRIER.format(32) + V + "if (t < 32) { v[t] = t; arrive(&bar); v[FIX] = 0; }"
        "else { wait(&bar, 0); x[t] = v[t - 32]; }",
        "t + 32",
        "t",
        "race",
    ),
    "one lane arrives for the warp": (
        BARRIER.format(1) + V + "if (t < 32) { v[t] = t; FIX if (t == 0) arrive(&bar); }"
        "else { wait(&bar, 0); x[t] = v[t - 32]; }",
        WARP_SYNC,
        "",
        "race",
    ),
    "mbarrier used before its set-up": (
        "__shared__ u64 bar; if (t == 0) init(&bar, 64); FIX arrive(&bar);",
        SYNC,
        "",
        "race",
    ),
    "own copy": (COPY + "FIX x[256 + t] = s[4 * t];", 'DO("cp.async.wait_group 0;");', SYNC, "missing wait"),
    "copy in a newer group": (
        'DO("cp.async.commit_group;");' + COPY + 'DO("cp.async.wait_group FIX;"); x[256 + t] = s[4 * t];',
        "0",
        "1",
        "missing wait",
    ),
    "another thread's copy": (COPY + 'DO("cp.async.wait_all;"); FIX x[256 + t] = s[t];', SYNC, "", "race"),
    "copy tracked by an mbarrier": (
        BARRIER.format(64) + COPY + "FIX wait(&bar, 0); x[256 + t] = s[t];",
        'PTX("cp.async.mbarrier.arrive.noinc.shared.b64 [%0];" :: "r"(at(&bar)));',
        "arrive(&bar);",
        "missing wait",
    ),
    "bulk load": (
        BARRIER.format(1) + f"if (t == 0) {{ expect(&bar, 256); {BULK_LOAD} }} FIX x[256 + t] = s[t];",
        "wait(&bar, 0);",
        SYNC,
        "missing wait",
    ),
    "a wait that skips a phase": (
        BARRIER.format(1) + "if (t == 0) { arrive(&bar); wait(&bar, 0); } FIX"
        "if (t == 0) arrive(&bar); __nanosleep(1); if (t == 32) wait(&bar, 1);",
        SYNC,
        WARP_SYNC,
        "race",
    ),
    "mbarrier invalidated under a wait": (
        BARRIER.format(64) + "arrive(&bar); wait(&bar, 0); FIX"
        'if (t == 0) PTX("mbarrier.inval.shared.b64 [%0];" :: "r"(at(&bar)));',
        SYNC,
        WARP_SYNC,
        "race",
    ),
    "bytes that never come": (
        BARRIER.format(1) + f"if (t == 0) {{ expect(&bar, FIX); {BULK_LOAD} }} wait(&bar, 0);",
        "256",
        "272",
        "deadlock",
    ),
    "fence by the writers": (
        f"s[t] = t; FIX __syncthreads(); if (t == 0) {{ {BULK_STORE} {BULK_WAIT} }}",
        PROXY_FENCE,
        f"if (t == 0) {PROXY_FENCE}",
        "missing fence",
    ),
    "fence by the issuer": (
        f"s[t] = t; __syncthreads(); if (t == 0) {{ FIX {BULK_STORE} {BULK_WAIT} }}",
        PROXY_FENCE,
        "__threadfence();",
        "missing fence",
    ),
    "bulk load over what was read": (
        REFILL.format(f"s[t] = t; {PROXY_FENCE} {SYNC} x[256 + t] = s[t ^ 32]; FIX {SYNC}"),
        PROXY_FENCE,
        f"if (t == 0) {PROXY_FENCE}",
        "missing fence",
    ),
    "bulk load over a matrix load": (
        REFILL.format(f"s[t] = t; {PROXY_FENCE} {SYNC} {LOAD_TILE.replace('x[t]', 'x[256 + t]')} FIX"),
        SYNC + PROXY_FENCE,
        PROXY_FENCE.replace("async", "async.global") + SYNC,
        "missing fence",
    ),
    "bulk load over what was written": (
        REFILL.format(f"s[t] = t; FIX {SYNC}"),
        PROXY_FENCE,
        "",
        "missing fence",
    ),
    "write under a bulk store": (
        f"s[t] = t; {PROXY_FENCE} {SYNC} if (t == 0) {{ {BULK_STORE} FIX }} {SYNC} s[t] = 0; {BULK_WAIT}",
        BULK_WAIT,
        "",
        "missing wait",
    ),
    "exit under a bulk store": (
        f"s[t] = t; {PROXY_FENCE} {SYNC} if (t == 0) {{ {BULK_STORE} FIX }}",
        BULK_WAIT,
        "",
        "missing wait",
    ),
    "too few at a barrier": ('DO("bar.sync 1, FIX;");', "64", "96", "deadlock"),
    "too many at a barrier": ('DO("bar.sync 1, FIX;");', "64", "32", "misuse"),
    "half a warp at a barrier": (
        'if (t & FIX) DO("bar.sync 0;"); else { x[t] = 1; DO("bar.sync 0;"); x[t] = 2; }',
        "32",
        "16",
        "deadlock",
    ),
    "too many at an mbarrier": (BARRIER.format("FIX") + "arrive(&bar);", "64", "48", "misuse"),
    "a flag that nobody sets": ("while (*(volatile int*)(x + 9) != FIX) {}", "9", "8", "deadlock"),
    "past an array": ("x[t + FIX] = 0;", "448", "449", "out of bounds"),
    "before an array": ("s[t] = x[t - FIX];", "0", "1", "out of bounds"),
    "past dynamic shared memory": ("s[t + FIX] = 0;", "960", "961", "out of bounds"),
    "past a static shared array": (
        "__shared__ volatile int a[64], c[64]; c[t] = 0; a[x[t] + FIX] = 0;",
        "0",
        "1",
        "out of bounds",
    ),
    "past a local array": ("volatile int a[4]; a[x[t] % FIX] = 1; s[t] = a[0];", "4", "5", "out of bounds"),
    "misaligned global": ("*(int4*)(x + FIX) = {};", "4", "2", "misaligned"),
    "misaligned shared": ("*(int2*)(s + x[FIX]) = {};", "2", "1", "misaligned"),
    "unwritten shared": (
        V + "if (t < FIX) v[t] = t; __syncthreads(); x[t] = v[63 - t];",
        "64",
        "63",
        "uninitialised",
    ),
    "failed assertion": ("if (x[t] == FIX) __trap();", "64", "63", "trap"),
    "lane outside its mask": ("x[t] = __shfl_sync(FIX, t, 0);", "~0u", "0xFFFFu", "misuse"),
}
# The same, for two blocks that form a cluster.
PAIR_CASES = {
    "two blocks write one place": ("x[FIX + t] = 1;", "64 * b", "63 * b", "race"),
    "two blocks in turn": (
        "x[64 * b + t] = 1; __syncthreads(); x[FIX] = 2;",
        "64 * b",
        "64 - 64 * b",
        "race",
    ),
    "a block reads what another writes": (
        "x[b] = 1; __syncthreads(); s[t] = x[x[2] - 2 + FIX];",
        "b",
        "1 - b",
        "race",
    ),
    "remote read": (
        "s[t] = t; FIX x[64 * b + t] = *in_block(s + t, 1 - b); cluster_sync();",
        "cluster_sync();",
        SYNC,
        "race",
    ),
    "remote block exits": (
        "cluster_sync(); *in_block(s + t, 1 - b) = t; FIX",
        "cluster_sync();",
        "",
        "missing wait",
    ),
    "asynchronous remote store": (
        BARRIER.format(1)
        + """cluster_sync(); if (t == 0) expect(&bar, 256);
        PTX("st.async.weak.mbarrier::complete_tx::bytes.b32 [%0], %1, [%2];"
            :: "l"(in_block(s + t, 1 - b)), "r"(t), "l"(in_block(&bar, 1 - b)) : "memory");
        FIX if (s[t] != t) __trap();""",
        "wait(&bar, 0);",
        "cluster_sync();",
        "missing wait",
    ),
    "relaxed arrival": (
        """s[t] = t; FIX DO("barrier.cluster.arrive.relaxed;"); DO("barrier.cluster.wait;");
        x[64 * b + t] = *in_block(s + t, 1 - b); cluster_sync();""",
        'DO("fence.acq_rel.cluster;");',
        'DO("fence.acq_rel.cta;");',
        "race",
    ),
    "remote arrival that nobody awaits": (
        BARRIER.format(1)
        + """cluster_sync();
        if (t == 0) PTX("mbarrier.arrive.release.cluster.b64 _, [%0];"
            :: "l"(in_block(&bar, 1 - b)) : "memory");
        FIX""",
        "wait(&bar, 0);",
        "",
        "missing wait",
    ),
    "wait with no arrival": (
        'FIX DO("barrier.cluster.wait;");',
        'DO("barrier.cluster.arrive;");',
        "",
        "misuse",
    ),
    "no such block": (
        "cluster_sync(); *in_block(s + t, FIX - b) = t; cluster_sync();",
        "1",
        "2",
        "out of bounds",
    ),
}


@pytest.mark.parametrize("name", [*CASES, *PAIR_CASES])
def test_caught(name: str) -> None:
    body, right, wrong, kind = (CASES | PAIR_CASES)[name]
    shape = {"grid": 2, "cluster": 2} if name in PAIR_CASES else {}
    run(body.replace("FIX", right), np.arange(512, dtype="i4"), **shape)
    with pytest.raises(sim.KernelError) as caught:
        run(body.replace("FIX", wrong), np.arange(512, dtype="i4"), **shape)
    assert caught.value.kind == kind, str(caught.value)


def test_a_phase_that_can_end_before_a_slow_waiter_has_seen_the_last() -> None:
    body = (
        BARRIER.format(1)
        + """
    if (t == 0) arrive(&bar);
    if (t >= 128) wait(&bar, 0);
    FIX
    if (t == 0) arrive(&bar);"""
    )
    run(body.replace("FIX", SYNC), None, block=256)
    with pytest.raises(sim.KernelError, match="race: this ends phase 1"):
        run(body.replace("FIX", "__nanosleep(1);"), None, block=256)


def test_a_race_names_both_sides() -> None:
    ptx = ptx_of(V + "v[t] = t; if (b == 2 && t == 40) x[0] = v[5];")
    with pytest.raises(sim.KernelError) as caught:
        sim.launch_ptx(ptx, [np.zeros(1, "i4")], grid=3, block=64, shared_bytes=256)
    pattern = r"race: .*`(st\S+) .*line (\d+)\) by (.*)\n  at `(ld\S+) .*line (\d+)\)\n  in kernel k, (.*)"
    found = re.fullmatch(pattern, str(caught.value))
    assert found, str(caught.value)
    assert (found[3], found[6]) == ("block (2, 0, 0), thread (5, 0, 0)", "block (2, 0, 0), thread (40, 0, 0)")
    lines = ptx.split("\n")
    assert found[1] in lines[int(found[2]) - 1]
    assert found[4] in lines[int(found[5]) - 1]


def test_blocks_far_apart_write_one_place() -> None:
    with pytest.raises(sim.KernelError, match=r"race: .*byte 0 of arg0 .* the write by block \(0, 0, 0\)"):
        run("x[b % 999] = 1;", np.zeros(999, "i4"), grid=1000)


def test_threads_that_exit_are_not_awaited() -> None:
    x = np.zeros(64, "i4")
    run("s[t] = t; if (t >= 40) return; __syncthreads(); x[t] = s[63 - t];", x)
    assert x[:40].tolist() == list(range(63, 23, -1))


def test_read_only_array() -> None:
    with pytest.raises(sim.KernelError, match="arg0, which is read-only"):
        run("x[t] = 1;", np.frombuffer(bytes(256), "i4"))


def test_register_pool() -> None:
    body = """
    if (t < 128) DO("setmaxnreg.dec.sync.aligned.u32 40;");
    else DO("setmaxnreg.inc.sync.aligned.u32 232;");"""
    ptx = ptx_of(body)
    sim.launch_ptx(ptx, [None], block=384)
    with pytest.raises(sim.KernelError, match=r"(?s)deadlock.*240"):
        sim.launch_ptx(ptx.replace("232", "240"), [None], block=384)
