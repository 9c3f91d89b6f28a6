"""Ops as users write them at the first try, each beside the same in PyTorch.

`first.CASES` has the twenty that the compiler is tuned on, and `held_out.CASES` ten that show
whether its rules are general. Only `peers` and `measure` import torch.
"""
