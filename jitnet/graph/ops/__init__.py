"""ONNX nodes, mapped onto the op library. Importing this package fills the table of converters."""

import importlib
import pkgutil

for _family in pkgutil.iter_modules(__path__):
    importlib.import_module(f"{__name__}.{_family.name}")
