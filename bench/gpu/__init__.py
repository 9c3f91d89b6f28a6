"""Benchmarks beside PyTorch on a GPU. They download nothing."""
