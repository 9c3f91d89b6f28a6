"""Elementwise nodes agree with onnxruntime, and with the standard where that has no kernel."""

import numpy as np
import pytest
from onnx import TensorProto
from onnx_models import assert_same, check_node, normal, run_node

UNARY = """Abs Neg Sign Reciprocal Ceil Floor Round Sqrt Erf Exp Log Sin Cos Tan Asin Acos Atan Sinh
    Cosh Tanh Asinh Acosh Atanh IsNaN Identity"""
BINARY = "Add Sub Mul Div Pow Equal Less LessOrEqual Greater GreaterOrEqual"
SPECIAL = np.array([np.nan, np.inf, -np.inf, 0, 0.5, 1.5, -2.5], np.float32)
SIGNED = np.array([7, -7, 7, -7, 0], np.int32), np.array([2, 2, -2, -2, 3], np.int32)


@pytest.mark.parametrize("op_type", UNARY.split())
def test_unary(op_type):
    check_node(op_type, np.append(normal(12), SPECIAL), opset=18, device="reference")


@pytest.mark.parametrize("op_type", BINARY.split())
def test_binary_nodes_broadcast(op_type):
    check_node(op_type, normal(3, 1, 19).round(), normal(2, 1).round() + 4)


@pytest.mark.parametrize("op_type", ["Sum", "Mean", "Min", "Max"])
def test_variadic(op_type):
    check_node(op_type, normal(2, 7), SPECIAL, normal(2, 1))
    check_node(op_type, normal(3), device="reference")


@pytest.mark.parametrize("name", ["And", "Or", "Xor"])
def test_logic(name):
    check_node(name, normal(19) > 0, normal(2, 1) > 0)
    check_node(f"Bitwise{name}", *SIGNED)


def test_integer_division_and_remainders():
    check_node("Div", *SIGNED)
    check_node("Mod", *SIGNED)
    check_node("Mod", *SIGNED, fmod=1)
    check_node("Mod", normal(9) * 9, normal(1), fmod=1)


def test_a_power_has_the_type_of_its_base():
    check_node("Pow", np.array([3, 16777217]), np.array([2.5, 1], np.float32))
    check_node("Pow", normal(4), np.array([2, 3, -1, 0]))
    assert_same(run_node("Pow", np.array([3]), np.array([39], np.uint64)), [3**39])


@pytest.mark.parametrize("direction", ["LEFT", "RIGHT"])
def test_bit_shift(direction):
    check_node("BitShift", np.uint8([1, 200, 37]), np.uint8([7, 1, 0]), direction=direction)


@pytest.mark.parametrize(("negative", "positive"), [(1, 1), (0, 1), (1, 0), (0, 0)])
def test_is_inf(negative, positive):
    check_node("IsInf", SPECIAL, detect_negative=negative, detect_positive=positive)


def test_clip():
    check_node("Clip", SPECIAL, opset=7, min=-1.0)
    check_node("Clip", SPECIAL, np.float32(-1), np.float32(1))
    check_node("Clip", SIGNED[0], None, np.int32(1))
    check_node("Clip", normal(9), 1.0, -1.0)


@pytest.mark.parametrize("to", ["BOOL", "INT8", "INT64", "FLOAT16", "DOUBLE"])
def test_cast(to):
    check_node("Cast", np.append(normal(18) * 20, np.float32(0)), to=getattr(TensorProto, to))


def test_casts_by_example_and_by_bits():
    assert_same(run_node("CastLike", np.array([1.9, -1.9]), np.int8([])), np.int8([1, -1]))
    bits = run_node("BitCast", SPECIAL, to=TensorProto.UINT32, opset=26)
    assert_same(bits, SPECIAL.view(np.uint32))
