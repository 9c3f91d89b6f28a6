"""Rewrites attention and its gradient so that the scores are never materialized."""
