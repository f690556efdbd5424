"""Attention's backward pass: one description in kernel.py, on the forward's keys, rows and scores."""
