"""The op library: pure functions of traced values, with one module for each family of ops."""
