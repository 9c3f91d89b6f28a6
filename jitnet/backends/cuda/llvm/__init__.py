"""The GPU's intrinsics, and compilation of generated source to PTX and cubins."""
