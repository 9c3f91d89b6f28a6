"""Turns scans, sorts, scatters and grouped GEMMs into kernels that a GPU's threads can share."""
