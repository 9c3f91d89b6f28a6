"""The losses as modules, which hold their settings, and their weights as buffers.

`reduction` and what follows it are keyword-only: PyTorch has deprecated parameters before them.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from jitnet.eager.variables import Variable
from jitnet.nn import functional
from jitnet.nn.module import Module


@dataclass(eq=False, kw_only=True)
class _Loss(Module):
    reduction: str = "mean"


class _WeightedLoss(_Loss):
    weight: Variable | None

    def __init__(self, weight: Any = None, *, reduction: str = "mean") -> None:
        super().__init__(reduction=reduction)
        self.register_buffer("weight", weight)


class MSELoss(_Loss):
    """`mse_loss` as a module."""

    def forward(self, input: Any, target: Any) -> Any:
        return functional.mse_loss(input, target, reduction=self.reduction)


class L1Loss(_Loss):
    """`l1_loss` as a module."""

    def forward(self, input: Any, target: Any) -> Any:
        return functional.l1_loss(input, target, reduction=self.reduction)


@dataclass(eq=False, kw_only=True)
class SmoothL1Loss(_Loss):
    """`smooth_l1_loss` as a module."""

    beta: float = 1.0

    def forward(self, input: Any, target: Any) -> Any:
        return functional.smooth_l1_loss(input, target, reduction=self.reduction, beta=self.beta)


@dataclass(eq=False)
class HuberLoss(Module):
    """`huber_loss` as a module."""

    reduction: str = "mean"
    delta: float = 1.0

    def forward(self, input: Any, target: Any) -> Any:
        return functional.huber_loss(input, target, self.reduction, self.delta)


class NLLLoss(_WeightedLoss):
    """`nll_loss` as a module."""

    def __init__(
        self, weight: Any = None, *, ignore_index: int = -100, reduction: str = "mean"
    ) -> None:
        super().__init__(weight, reduction=reduction)
        self.ignore_index = ignore_index

    def forward(self, input: Any, target: Any) -> Any:
        return functional.nll_loss(
            input, target, self.weight, ignore_index=self.ignore_index, reduction=self.reduction
        )


class CrossEntropyLoss(_WeightedLoss):
    """`cross_entropy` as a module."""

    def __init__(
        self,
        weight: Any = None,
        *,
        ignore_index: int = -100,
        reduction: str = "mean",
        label_smoothing: float = 0.0,
    ) -> None:
        super().__init__(weight, reduction=reduction)
        self.ignore_index, self.label_smoothing = ignore_index, label_smoothing

    def forward(self, input: Any, target: Any) -> Any:
        return functional.cross_entropy(
            input,
            target,
            self.weight,
            ignore_index=self.ignore_index,
            reduction=self.reduction,
            label_smoothing=self.label_smoothing,
        )


class BCELoss(_WeightedLoss):
    """`binary_cross_entropy` as a module."""

    def forward(self, input: Any, target: Any) -> Any:
        return functional.binary_cross_entropy(input, target, self.weight, reduction=self.reduction)


class BCEWithLogitsLoss(_WeightedLoss):
    """`binary_cross_entropy_with_logits` as a module."""

    pos_weight: Variable | None

    def __init__(
        self, weight: Any = None, *, reduction: str = "mean", pos_weight: Any = None
    ) -> None:
        super().__init__(weight, reduction=reduction)
        self.register_buffer("pos_weight", pos_weight)

    def forward(self, input: Any, target: Any) -> Any:
        return functional.binary_cross_entropy_with_logits(
            input, target, self.weight, reduction=self.reduction, pos_weight=self.pos_weight
        )


@dataclass(eq=False, kw_only=True)
class KLDivLoss(_Loss):
    """`kl_div` as a module."""

    log_target: bool = False

    def forward(self, input: Any, target: Any) -> Any:
        return functional.kl_div(
            input, target, reduction=self.reduction, log_target=self.log_target
        )


@dataclass(eq=False)
class MarginRankingLoss(_Loss):
    """`margin_ranking_loss` as a module."""

    margin: float = 0.0

    def forward(self, input1: Any, input2: Any, target: Any) -> Any:
        return functional.margin_ranking_loss(
            input1, input2, target, self.margin, reduction=self.reduction
        )


@dataclass(eq=False)
class HingeEmbeddingLoss(_Loss):
    """`hinge_embedding_loss` as a module."""

    margin: float = 1.0

    def forward(self, input: Any, target: Any) -> Any:
        return functional.hinge_embedding_loss(input, target, self.margin, reduction=self.reduction)


@dataclass(eq=False)
class CosineEmbeddingLoss(_Loss):
    """`cosine_embedding_loss` as a module."""

    margin: float = 0.0

    def forward(self, input1: Any, input2: Any, target: Any) -> Any:
        return functional.cosine_embedding_loss(
            input1, input2, target, self.margin, reduction=self.reduction
        )


@dataclass(eq=False)
class TripletMarginLoss(_Loss):
    """`triplet_margin_loss` as a module."""

    margin: float = 1.0
    p: float = 2.0
    eps: float = 1e-6
    swap: bool = False

    def forward(self, anchor: Any, positive: Any, negative: Any) -> Any:
        settings = self.margin, self.p, self.eps, self.swap
        return functional.triplet_margin_loss(
            anchor, positive, negative, *settings, reduction=self.reduction
        )
