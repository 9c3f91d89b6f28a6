"""FlashAttention, and the back-to-back GEMMs of its backward pass."""
