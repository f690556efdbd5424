"""A grouped product, as a loop over the groups."""

from itertools import pairwise

import numpy as np

from . import product


def grouped_product(a, b, offsets, dtype):
    spans = pairwise(offsets)
    return np.concatenate(
        [product(a[start:stop], each, dtype) for each, (start, stop) in zip(b, spans, strict=True)]
    )
