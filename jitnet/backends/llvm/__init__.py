"""Lowers generated source to LLVM IR. Only `llvm` packages import numba, and only to compile."""
