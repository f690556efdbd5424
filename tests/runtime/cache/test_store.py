"""The files of the cache."""

import multiprocessing
import os
import resource
import signal
import stat

import pytest

from tvm_tile.runtime.cache.store import Store

STORE = Store("things", format=1)
FORK = multiprocessing.get_context("fork")
pytestmark = pytest.mark.usefixtures("empty_cache")


def exit_codes(*functions):
    children = [FORK.Process(target=function) for function in functions]
    for child in children:
        child.start()
    for child in children:
        child.join()
    return [child.exitcode for child in children]


def test_it_is_private():
    STORE.write("key", b"data")
    assert [stat.S_IMODE(each.stat().st_mode) for each in (STORE.folder, *STORE.sizes())] == [0o700, 0o600]
    STORE.folder.chmod(0o777)
    assert STORE.read("key") is None
    STORE.write("other", b"data")
    assert len(STORE.sizes()) == 1


def test_another_format_or_another_keys_file_is_not_read():
    STORE.write("key", b"data")
    assert STORE.read("key") == b"data"
    assert Store("things", format=2).read("key") is None
    (first,) = STORE.sizes()
    STORE.write("other", b"more")
    (second,) = set(STORE.sizes()) - {first}
    second.replace(first)
    assert STORE.read("key") is None


def test_the_least_recently_used_goes_first(monkeypatch):
    monkeypatch.setenv("TVM_TILE_CACHE_BYTES", "2500")
    for key in "ab":
        STORE.write(key, bytes(1000))
    for path in STORE.sizes():
        os.utime(path, (1, 1))
    STORE.read("a")
    STORE.write("c", bytes(1000))
    assert [key for key in "abc" if STORE.read(key)] == ["a", "c"]


@pytest.mark.parametrize(
    ("action", "code", "files"), [(signal.SIG_IGN, 0, 1), (signal.SIG_DFL, -signal.SIGXFSZ, 2)]
)
def test_a_write_that_fails_or_is_killed_half_way_changes_nothing(action, code, files):
    def write():
        signal.signal(signal.SIGXFSZ, action)
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        resource.setrlimit(resource.RLIMIT_FSIZE, (500, 500))
        STORE.write("key", bytes(1000))

    STORE.write("key", b"old")
    assert exit_codes(write) == [code]
    assert STORE.read("key") == b"old" and len(STORE.sizes()) == files
    STORE.trim(0)
    assert not list(STORE.folder.iterdir())


def test_processes_write_read_and_evict_at_once(monkeypatch):
    monkeypatch.setenv("TVM_TILE_CACHE_BYTES", "35000")

    def work():
        hits = 0
        for n in range(200):
            key = str(n % 5)
            STORE.write(key, key.encode() * 10000)
            data = STORE.read(key)
            assert data in (None, key.encode() * 10000)
            hits += data is not None
        assert hits

    assert exit_codes(work, work, work) == [0, 0, 0]
