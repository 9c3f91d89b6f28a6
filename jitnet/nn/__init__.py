"""Modules, layers and losses, with PyTorch's names and signatures."""

# ruff: noqa: I001, RUF022 (the long lists are packed, and grouped by family)

from jitnet.nn import init
from jitnet.nn.activations import (
    ELU, Flatten, GELU, Hardsigmoid, Hardswish, Identity, LeakyReLU, LogSoftmax, Mish, ReLU, ReLU6,
    SiLU, Sigmoid, Softmax, Softplus, Tanh,
)  # fmt: skip
from jitnet.nn.attention import MultiheadAttention
from jitnet.nn.containers import ModuleDict, ModuleList, Sequential
from jitnet.nn.functional import (
    binary_cross_entropy, binary_cross_entropy_with_logits, cosine_embedding_loss, cross_entropy,
    dropout, hinge_embedding_loss, huber_loss, kl_div, l1_loss, l1_penalty, l2_penalty,
    margin_ranking_loss, mse_loss, nll_loss, smooth_l1_loss, triplet_margin_loss,
)  # fmt: skip
from jitnet.nn.linear import (
    Conv1d, Conv2d, Conv3d, ConvTranspose1d, ConvTranspose2d, Embedding, Linear,
)  # fmt: skip
from jitnet.nn.losses import (
    BCELoss, BCEWithLogitsLoss, CosineEmbeddingLoss, CrossEntropyLoss, HingeEmbeddingLoss,
    HuberLoss, KLDivLoss, L1Loss, MSELoss, MarginRankingLoss, NLLLoss, SmoothL1Loss,
    TripletMarginLoss,
)  # fmt: skip
from jitnet.nn.masking import Dropout
from jitnet.nn.module import Module
from jitnet.nn.norms import (
    BatchNorm1d, BatchNorm2d, BatchNorm3d, GroupNorm, InstanceNorm, InstanceNorm1d, InstanceNorm2d,
    InstanceNorm3d, LayerNorm, RMSNorm,
)  # fmt: skip
from jitnet.nn.pooling import (
    AdaptiveAvgPool1d, AdaptiveAvgPool2d, AdaptiveAvgPool3d, AdaptiveMaxPool1d, AdaptiveMaxPool2d,
    AdaptiveMaxPool3d, AvgPool1d, AvgPool2d, AvgPool3d, MaxPool1d, MaxPool2d, MaxPool3d,
)  # fmt: skip
from jitnet.nn.recurrent import GRU, LSTM, RNN

__all__ = [
    "ELU", "Flatten", "GELU", "Hardsigmoid", "Hardswish", "Identity", "LeakyReLU", "LogSoftmax",
    "Mish", "ReLU", "ReLU6", "SiLU", "Sigmoid", "Softmax", "Softplus", "Tanh",
    "MultiheadAttention",
    "ModuleDict", "ModuleList", "Sequential",
    "init",
    "binary_cross_entropy", "binary_cross_entropy_with_logits", "cosine_embedding_loss",
    "cross_entropy", "dropout", "hinge_embedding_loss", "huber_loss", "kl_div", "l1_loss",
    "l1_penalty", "l2_penalty", "margin_ranking_loss", "mse_loss", "nll_loss", "smooth_l1_loss",
    "triplet_margin_loss",
    "BCELoss", "BCEWithLogitsLoss", "CosineEmbeddingLoss", "CrossEntropyLoss", "HingeEmbeddingLoss",
    "HuberLoss", "KLDivLoss", "L1Loss", "MSELoss", "MarginRankingLoss", "NLLLoss", "SmoothL1Loss",
    "TripletMarginLoss",
    "Conv1d", "Conv2d", "Conv3d", "ConvTranspose1d", "ConvTranspose2d", "Embedding", "Linear",
    "Dropout",
    "Module",
    "BatchNorm1d", "BatchNorm2d", "BatchNorm3d", "GroupNorm", "InstanceNorm", "InstanceNorm1d",
    "InstanceNorm2d", "InstanceNorm3d", "LayerNorm", "RMSNorm",
    "AdaptiveAvgPool1d", "AdaptiveAvgPool2d", "AdaptiveAvgPool3d", "AdaptiveMaxPool1d",
    "AdaptiveMaxPool2d", "AdaptiveMaxPool3d", "AvgPool1d", "AvgPool2d", "AvgPool3d", "MaxPool1d",
    "MaxPool2d", "MaxPool3d",
    "GRU", "LSTM", "RNN",
]  # fmt: skip
