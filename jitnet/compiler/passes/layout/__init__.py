"""Layout assignment: loop order, strides and flat buffers, by a list of per-launch rewrites."""
