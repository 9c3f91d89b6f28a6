"""The tape, `backward()` and `jn.grad`. The derivative rules are in `compiler/autodiff/`."""
