"""The matrix product. Its plans are in ../matmul_plan.py."""
