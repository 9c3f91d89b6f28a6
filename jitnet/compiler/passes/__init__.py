"""The transformations that `compiler/pipeline.py` lists."""
