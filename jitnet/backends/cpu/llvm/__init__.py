"""Compiles generated source and the plan runner to CPU object code."""
