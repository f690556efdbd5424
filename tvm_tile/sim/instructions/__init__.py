"""A handler for each PTX instruction. Importing this package registers them."""

from . import (  # noqa: F401
    atomics,
    bits,
    bulk_copy,
    compare,
    convert,
    copy,
    floating,
    integer,
    load_store,
    mbarrier,
    mma,
    move,
    synchronise,
    traps,
    warp,
    wgmma,
    wmma,
)
