"""Reverse-mode gradients. They are again index functions, and fuse as any others do."""
