"""Reverse-mode autodiff on the graph IR. Its results are ordinary nodes, and fuse like any."""
