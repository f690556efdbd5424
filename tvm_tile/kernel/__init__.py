"""A kernel as a tree of typed steps, with its verifier and the bounds of its accesses."""
