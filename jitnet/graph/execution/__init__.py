"""Running a graph: partitioning it, tracing the partitions, and interpreting the rest."""
