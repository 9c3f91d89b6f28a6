"""Ops as users write them at the first try, at a GPU's sizes, each beside the same in PyTorch.

`cases.SETS` has the ops of `bench.user_ops`, eight kinds for which people reach for Triton, and
three masks of attention.
"""
