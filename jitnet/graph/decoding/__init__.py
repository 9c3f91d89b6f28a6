"""Token-by-token decoding from a language model, with its key-value cache kept in place."""
