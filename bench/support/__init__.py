"""What the benchmarks share: timing, tables, charts and reference answers."""
