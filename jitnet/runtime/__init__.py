"""Plans, the memory planner, the kernel cache, and profiles."""
