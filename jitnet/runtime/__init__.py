"""Plans, the memory planner, the kernel cache, and the choice of a plan for each call."""
