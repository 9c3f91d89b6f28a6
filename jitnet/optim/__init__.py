"""Optimizers, gradient clipping and learning-rate schedulers, with PyTorch's names."""

from jitnet.optim import lr_scheduler
from jitnet.optim.clipping import clip_grad_norm, clip_grad_value
from jitnet.optim.descent import SGD, Adam, AdamW
from jitnet.optim.optimizer import Optimizer

__all__ = ["SGD", "Adam", "AdamW", "Optimizer", "clip_grad_norm", "clip_grad_value", "lr_scheduler"]
