"""The CPU's schedules. Each emits a kernel's source over vector tiles."""
