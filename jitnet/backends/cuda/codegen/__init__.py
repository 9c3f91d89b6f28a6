"""The GPU's schedules. Each emits the source that one thread runs."""
