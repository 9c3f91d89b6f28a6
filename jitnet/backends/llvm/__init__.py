"""From generated source to LLVM IR. Only `native` packages import numba, and only to compile."""
