"""The CUDA backend: `codegen` emits kernels, `llvm` compiles them, and `runtime` launches them."""
