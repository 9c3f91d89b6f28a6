"""NVIDIA GPUs: schedules over threads, and the driver that runs them."""
