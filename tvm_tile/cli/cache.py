"""Show the kernel cache, or empty it."""

from argparse import ArgumentParser, Namespace

from tvm_tile.runtime import cache


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("--clear", action="store_true", help="remove every compiled kernel")


def main(args: Namespace) -> int:
    if args.clear:
        cache.clear(disk=True)
    info = cache.info()
    print(f"{info.folder}: {info.entries} kernels, {info.bytes:,} bytes")
    return 0
