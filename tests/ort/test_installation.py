"""After `install`, every way of finding onnxruntime finds jitnet."""

import onnx
import pytest
from devices import in_new_process, normal
from onnx_texts import parsed_with

from jitnet.ort.transformers.io_binding_helper import TypeHelper

FINDS_JITNET = """
    import importlib.metadata, importlib.util
    jitnet.ort.install()
    import onnxruntime, onnxruntime.backend, onnxruntime.capi._pybind_state as C
    from onnxruntime.capi.onnxruntime_inference_collection import InferenceSession
    from onnxruntime.capi.onnxruntime_pybind11_state import NoSuchFile
    from onnxruntime.transformers.io_binding_helper import TypeHelper

    assert onnxruntime is jitnet.ort and InferenceSession is jitnet.InferenceSession
    assert C.NoSuchFile is NoSuchFile is jitnet.ort.errors.NoSuchFile
    assert TypeHelper.__module__.startswith("jitnet") and onnxruntime.backend.prepare
    assert importlib.util.find_spec("onnxruntime") and importlib.util.find_spec("onnxruntime.capi")
    assert importlib.util.find_spec("onnxruntime.training") is None
    assert importlib.metadata.version("onnxruntime") == onnxruntime.__version__
    assert importlib.metadata.metadata("onnxruntime")["Summary"] == "jitnet.ort"
    assert importlib.metadata.version("numpy") == sys.modules["numpy"].__version__
"""


def test_without_the_real_package(tmp_path):
    setup = f"""
    import importlib.util, pathlib, sys
    site = pathlib.Path(importlib.util.find_spec("onnxruntime").origin).parents[1]
    rest = {str(tmp_path)!r}
    for entry in site.iterdir():
        if not entry.name.startswith("onnxruntime"):
            pathlib.Path(rest, entry.name).symlink_to(entry)
    sys.path[sys.path.index(str(site))] = rest
    assert importlib.util.find_spec("onnxruntime") is None
    import jitnet
    assert "jitnet.ort" not in sys.modules and "onnx" not in sys.modules
    """
    end = """
    print(importlib.util.find_spec("onnxruntime.quantization"), hasattr(onnxruntime, "tools"))
    """
    assert in_new_process(setup + FINDS_JITNET + end) == "None False\n"


def test_with_the_real_package_imported_before(tmp_path):
    text = "g (float[1, 8] x) => (float[1, 8] y) { y = MatMul(x, w) }"
    onnx.save(parsed_with(text, w=normal(8, 8)), tmp_path / "model.onnx")
    setup = """
    import sys, warnings, onnxruntime, jitnet
    with warnings.catch_warnings(record=True) as caught:
        jitnet.ort.install()
    assert "imported already" in str(caught[-1].message)
    """
    tools = f"""
    from onnxruntime import quantization
    from onnxruntime.transformers.onnx_model import OnnxModel
    quantization.quantize_dynamic(*({str(tmp_path)!r} + x for x in ("/model.onnx", "/small.onnx")))
    """
    in_new_process(setup + FINDS_JITNET + tools)
    assert "MatMulInteger" in [x.op_type for x in onnx.load(tmp_path / "small.onnx").graph.node]


def test_type_names():
    names = {"float": "float32", "double": "float64", "int64": "int64", "bool": "bool"}
    for name, dtype in names.items():
        assert TypeHelper.ort_type_to_numpy_type(f"tensor({name})").__name__ == dtype
        assert TypeHelper.torch_type_to_numpy_type(f"torch.{dtype}").__name__ == dtype
    with pytest.raises(ValueError, match="not the type of a tensor"):
        TypeHelper.ort_type_to_onnx_type("seq(tensor(float))")
