"""Convolutions, as formulas that the description of `tt.tensorize` turns into kernels."""
