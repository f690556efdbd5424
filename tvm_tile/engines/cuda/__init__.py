"""The CUDA back end: its engines, their emitters and their pipelines."""
