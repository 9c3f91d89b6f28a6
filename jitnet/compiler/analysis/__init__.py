"""Pattern matching on kernels: loop structure, contractions (GEMMs) and attention."""
