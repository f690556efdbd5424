"""The CPU engine beside NumPy, PyTorch and ONNX Runtime: `python -m benchmarks.cpu`."""
