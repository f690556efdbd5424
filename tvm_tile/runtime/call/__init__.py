"""The path of a call on arrays: from its arguments to the kernels that it launches."""
