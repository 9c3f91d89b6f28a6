"""The GPU's schedules. Each emits the source of one thread."""
