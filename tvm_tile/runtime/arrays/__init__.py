"""NumPy's, torch's and TVM's arrays, as views and addresses."""
