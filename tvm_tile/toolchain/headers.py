"""Parse few of CUDA's headers, and precompile those: they are most of a small kernel's compile time."""

import os
import re
import resource
import shutil
import tempfile
from collections.abc import Hashable
from functools import cache
from multiprocessing.util import Finalize
from pathlib import Path

# Each source from TVM includes all of <cuda/std/type_traits> for these. That alone takes over half a second.
_TRAITS = (
    "is_same",
    "is_integral",
    "is_signed",
    "is_unsigned",
    "is_floating_point",
    "enable_if",
    "conditional",
)
_KNOWN_USE = re.compile(rf"using cuda::std::(u?int\d+_t|is_same_v|{'|'.join(_TRAITS)});")
# TVM includes the first two before any source. They bring in the 16-bit and 8-bit float types.
_ALWAYS = ("cuda/std/cstdint", "cuda/std/limits", *(f"cuda/std/__type_traits/{name}.h" for name in _TRAITS))
_HEAVY = ("cuda/std/type_traits", "mma.h")
_INCLUDE = re.compile(r"(?m)^[ \t]*#include <(.*?)>")
_ROOM = 2**30  # Free disk space below which nothing is precompiled. One set of headers takes up to 65 MB.

_numbers: dict[Hashable, int] = {}  # Each setting seen so far, and the number of its folder.


def without_needless_includes(source: str) -> str:
    """Blank <cuda.h>, which is for the host, and <cuda/std/type_traits> if the leading includes will do."""
    needless = ["cuda.h"]
    if not re.search(r"\bcuda::|namespace\s+cuda\b", _KNOWN_USE.sub("", source)):
        needless.append("cuda/std/type_traits")
    return _INCLUDE.sub(lambda line: "" if line[1] in needless else line[0], source)


def leading_includes(source: str) -> str:
    """The text to put first, so that NVRTC can precompile the heavy headers that `source` includes."""
    included = _INCLUDE.findall(source)
    headers = [*_ALWAYS, *(header for header in _HEAVY if header in included)]
    return "".join(f"#include <{header}>\n" for header in headers) + "#pragma nv_hdrstop\n"


def precompile_options(setting: Hashable) -> list[str]:
    """NVRTC's options for one more compile with `setting`: its includes and its other options.

    The first compile gets none, since precompiling pays only if more follow.
    """
    if setting not in _numbers:
        _numbers[setting] = len(_numbers)
        return []
    largest_file, _ = resource.getrlimit(resource.RLIMIT_FSIZE)  # Negative if there is no limit.
    if shutil.disk_usage(tempfile.gettempdir()).free < _ROOM or 0 <= largest_file < _ROOM:
        return []
    folder = _folder(os.getpid()) / str(_numbers[setting])
    folder.mkdir(parents=True, exist_ok=True)
    return ["--pch", "--pch-messages=false", f"--pch-dir={folder}"]


@cache
def _folder(process_id: int) -> Path:
    """A precompiled header is valid only in the process that made it, so each has its own folder."""
    folder = tempfile.mkdtemp(prefix=f"tvm_tile_{process_id}_")
    # Unlike atexit, this also runs in a multiprocessing worker, and never in a forked child.
    Finalize(None, shutil.rmtree, args=(folder, True), exitpriority=0)
    return Path(folder)
