"""Show the kernel cache, or empty it."""

from argparse import Namespace

from tvm_tile.runtime import cache


def main(args: Namespace) -> int:
    if args.clear:
        cache.clear(disk=True)
    info = cache.info()
    print(f"{info.folder}: {info.entries} kernels, {info.bytes:,} bytes")
    return 0
