"""Symbolic algebra on expressions: simplification, index arithmetic, intervals and shapes."""
