"""A convolution, as a product with an unfolded copy of the padded input."""

import numpy as np

from . import product


def conv(x, w, dtype, bias=None, stride=1, padding=0, dilation=1, groups=1):
    """For batches with one or two spatial axes. The sums are rounded to `dtype`, and again with the bias."""
    spatial = w.ndim - 2
    stride, padding, dilation = (np.broadcast_to(each, spatial) for each in (stride, padding, dilation))
    x = np.pad(x, [(0, 0), (0, 0), *zip(padding, padding, strict=True)])
    lengths = np.array(x.shape[2:]) - (np.array(w.shape[2:]) - 1) * dilation
    starts = [np.array(tap) * dilation for tap in np.ndindex(w.shape[2:])]
    unfolded = np.stack([x[(..., *map(slice, each, each + lengths, stride))] for each in starts], axis=2)
    depth, pixels = w[0].size, unfolded.shape[3:]
    y = product(w.reshape(groups, -1, depth), unfolded.reshape(len(x), groups, depth, -1), dtype)
    y = y.reshape(len(x), len(w), -1)
    if bias is not None:
        y = y + bias.astype(dtype)[:, None]
    return y.reshape(len(x), len(w), *pixels)
