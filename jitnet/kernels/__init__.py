"""The op library: pure functions of traced values, a file a family."""
