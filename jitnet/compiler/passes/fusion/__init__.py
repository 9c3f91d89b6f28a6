"""Fusion: which values are materialized, and which are inlined into their consumers."""
