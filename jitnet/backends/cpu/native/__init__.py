"""From generated source to object code. Only this package imports numba, and only to compile."""
