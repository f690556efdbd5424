"""Bugs to put into the compiler, in the process that runs the kernels."""

import os

import tvm

from tvm_tile.engines.cpu.vector import vectorizer


def forget_rounding():
    """The CPU keeps short floats as the float32 that it computes them in."""
    vectorizer.rounded = lambda out, dtype, value: value


def die():
    tvm.tirx.build = lambda *_: os._exit(1)
