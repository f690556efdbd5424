"""Vector code for LLVM, from the expression for one element."""
