"""Public attention: the op in `nn`, with a key for its dropout drawn from the random state."""

from __future__ import annotations

from typing import Any

from jitnet.eager.base import TensorBase
from jitnet.eager.ops.convert import as_tensor_like
from jitnet.eager.ops.nn import scaled_dot_product_attention as _attention
from jitnet.eager.ops.sampling import dropout_rate, key_on


def scaled_dot_product_attention(
    query: Any,
    key: Any,
    value: Any,
    attn_mask: Any = None,
    dropout_p: Any = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
) -> Any:
    """`softmax(query @ key.T * scale + attn_mask) @ value`, over (..., heads, length, features).

    A boolean mask is true where a query may attend, and a fully masked query gives zeros. Keys and
    values may have fewer heads than queries (grouped-query attention): adjacent heads share one.
    `dropout_p` applies dropout to the softmax, with a new mask at each call.
    """
    if (p := dropout_rate(dropout_p)) is None:
        if attn_mask is None and not is_causal and scale is None:
            return _attention(query, key, value)  # a call of tensors alone takes the fast path
        return _attention(query, key, value, attn_mask, is_causal, scale)
    operands = [x if x is None else as_tensor_like(x) for x in (query, key, value, attn_mask)]
    device = next((x.device for x in operands if isinstance(x, TensorBase)), "cpu")
    return _attention(*operands, is_causal, scale, key_on(device), p)
