"""The CUDA driver, device memory, and launches as CUDA graphs."""
