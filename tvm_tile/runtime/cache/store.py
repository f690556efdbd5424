"""Files in the user's cache folder. Whatever goes wrong with one, it only counts as missing."""

import hashlib
import os
import tempfile
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import platformdirs

DEFAULT_BYTES = 512 * 2**20
_SUFFIXES = _ENTRY, _PARTIAL = ".entry", ".partial"
_DIGEST_SIZE = hashlib.sha256().digest_size


@dataclass(frozen=True)
class Store:
    """One kind of entry, such as "kernels". Entries that were written in another `format` are not seen."""

    name: str
    format: int

    @property
    def folder(self) -> Path:
        root = os.environ.get("TVM_TILE_CACHE_DIR") or platformdirs.user_cache_dir("tvm-tile")
        return Path(root, self.name)

    def read(self, key: str) -> bytes | None:
        path = self._path(key)
        try:
            self._require_private()
            content = path.read_bytes()
        except OSError:
            return None
        digest, data = content[:_DIGEST_SIZE], content[_DIGEST_SIZE:]
        if digest != _digest(path, data):
            return None
        with suppress(OSError):
            path.touch()  # The least recently used go first.
        return data

    def write(self, key: str, data: bytes) -> None:
        path, limit = self._path(key), _limit()
        with suppress(OSError):
            self.folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            self._require_private()
            descriptor, partial = tempfile.mkstemp(_PARTIAL, dir=self.folder)
            try:
                with open(descriptor, "wb") as file:
                    file.write(_digest(path, data) + data)
                # A rename is atomic, so readers and other writers need no lock.
                os.replace(partial, path)
            finally:
                Path(partial).unlink(missing_ok=True)
            self.trim(limit)

    def sizes(self) -> dict[Path, int]:
        """Each file's size, the least recently used first. What killed writers left is among them."""
        found = []
        for path in self.folder.glob("*"):
            with suppress(OSError):  # Another process has removed it.
                if path.suffix in _SUFFIXES:
                    status = path.stat()
                    found.append((status.st_mtime_ns, path, status.st_size))
        return {path: size for _, path, size in sorted(found)}

    def trim(self, limit: int) -> None:
        """Remove files until at most `limit` bytes are left."""
        sizes = self.sizes()
        total = sum(sizes.values())
        for path, size in sizes.items():
            if total > limit or limit == 0:
                path.unlink(missing_ok=True)
                total -= size

    def _path(self, key: str) -> Path:
        return self.folder / (hashlib.sha256(f"{self.format} {key}".encode()).hexdigest() + _ENTRY)

    def _require_private(self) -> None:
        # Entries are machine code, so whoever can write here could run code as this user.
        status = self.folder.stat()
        if status.st_uid != os.getuid() or status.st_mode & 0o022:
            raise PermissionError(self.folder)


def _digest(path: Path, data: bytes) -> bytes:
    return hashlib.sha256(path.name.encode() + data).digest()


def _limit() -> int:
    text = os.environ.get("TVM_TILE_CACHE_BYTES", str(DEFAULT_BYTES))
    if not text.isdecimal():
        raise ValueError(f"TVM_TILE_CACHE_BYTES must be a whole number of bytes, not {text!r}")
    return int(text)
