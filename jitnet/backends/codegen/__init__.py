"""The code generator that all devices share: kernel IR to Python source over tiles."""
