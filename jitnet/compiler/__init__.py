"""The IR, its algebra, and the passes from traced values to kernels. No device appears here."""
