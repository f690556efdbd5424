"""`tt.tensorize` on functions that TVM generates, against stock `tvm.build` and MetaSchedule."""
