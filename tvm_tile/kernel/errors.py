"""The error of a kernel that is well formed, but that an engine cannot run."""

import tvm_ffi


@tvm_ffi.register_error  # So that it keeps its type through `tvm.build`.
class Unsupported(ValueError):
    """An engine cannot run a kernel. The message says why."""
