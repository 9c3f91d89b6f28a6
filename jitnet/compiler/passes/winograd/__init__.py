"""Winograd's algorithm for 3 x 3 convolutions."""
