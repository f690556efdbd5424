"""The ops that hold a row at a time: softmax, the norms and top-k."""
