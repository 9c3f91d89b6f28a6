"""The function transforms. Each traces its function once, and rewrites the graph."""
