"""The ops in PyTorch. Each function has the name of its case, and takes the same arguments."""
