"""Models whose inputs, outputs and initializers are complex."""

import numpy as np
import onnx
import pytest
from devices import normal, on_each_device
from onnx_models import oracle
from onnx_texts import parsed_with
from properties import assert_equal

import jitnet as jn

Z, TABLE = normal(3, 4) + 1j * normal(4, 3).T, normal(2, 4) - 1j * normal(4, 2).T
MOVES = """
    moves (complex64[n, 4] z, bool[4] mask) => (complex64[4, ?] y, int64[2] shape) {
        joined = Concat<axis = 0>(z, table)
        chosen = Where(mask, joined, filler)
        y = Transpose(chosen)
        shape = Shape(y)
    }
"""
MASK = np.array([True, False, True, True])


def moves(device="reference", **settings):
    return jn.load(parsed_with(MOVES, table=TABLE, filler=np.complex64(2 - 3j)), device, **settings)


def moved(z):
    return np.where(MASK, np.concatenate([z, TABLE]), np.complex64(2 - 3j)).T


@on_each_device
def test_nodes_move_both_parts(device):
    model = moves(device)
    assert model.inputs[0].dtype == model.outputs[0].dtype == "complex64"
    for z in (Z, Z, Z[:1], Z[:0]):
        results = model.run({"z": z, "mask": MASK})
        assert_equal(results["y"], moved(z))
        assert results["shape"].tolist() == [4, len(z) + 2]


@pytest.mark.parametrize("settings", [{}, {"optimize": False}, {"mode": "train"}])
def test_a_model_takes_tensors_lists_and_wider_arrays(settings):
    model = moves(**settings)
    for z in (jn.tensor(Z, device="reference"), Z.tolist(), Z.astype("complex128")):
        assert_equal(model(z, MASK)[0], moved(Z))
    assert_equal(jn.jit(model)(jn.tensor(Z, device="reference"), MASK)[0], moved(Z))


def test_an_inner_tensor_can_be_fed_fetched_and_pruned_to():
    model = moves()
    assert_equal(model.run({"chosen": Z}, ["y"])["y"], Z.T)
    assert_equal(model.prune(["joined"])(Z), np.concatenate([Z, TABLE]))


def test_gradients_pass_through_a_model():
    model, a = moves(), jn.Variable(Z.real, device="reference")
    model(jn.complex(1, a), MASK)[0].imag.sum().backward()
    assert_equal(a.grad, np.float32([MASK] * 3))


def test_a_large_initializer_is_saved_whole(tmp_path):
    table = np.tile(TABLE.astype("complex128"), (3000, 1))
    text = "pick (int64[2] i) => (complex128[2, 4] y) { y = Gather(table, i) }"
    jn.load(parsed_with(text, table=table)).save(tmp_path / "saved.onnx")
    assert_equal(
        onnx.numpy_helper.to_array(onnx.load(tmp_path / "saved.onnx").graph.initializer[0]), table
    )
    assert_equal(jn.load(tmp_path / "saved.onnx", "reference")([1, -2]), table[[1, -2]])


def test_branches_loops_and_sequences():
    text = """
        control (complex64[3, 4] z, bool flag) => (picked, rows, count, listed) {
            picked = If(flag) <
                then_branch = one () => (a) { a = Transpose(z) },
                else_branch = other () => (b) { b = Concat<axis = 0>(z, table) }
            >
            count, rows = Scan<num_scan_inputs = 1, scan_input_directions = [1], body = step (
                old, row) => (new, same) { new = Add(old, one) same = Identity(row) }
            >(one, z)
            pieces = SplitToSequence<keepdims = 0>(z)
            listed = SequenceMap<body = each (item) => (twice) {
                twice = Concat<axis = 0>(item, item)
            }>(pieces)
        }
    """
    model = jn.load(parsed_with(text, table=TABLE, one=np.float32(1)), "reference")
    for flag, picked in ((True, Z.T), (False, np.concatenate([Z, TABLE]))):
        results = model.run({"z": Z, "flag": flag})
        assert_equal(results["picked"], picked)
        assert_equal(results["rows"], Z[::-1])
        assert_equal(results["count"], np.float32(4))
        assert_equal(results["listed"], np.tile(Z, 2))


def test_a_function_that_is_complex_only_inside_is_exported(tmp_path):
    path, x = tmp_path / "spectrum.onnx", normal(3, 40)
    jn.export(lambda x: abs(jn.rfft(x)), path, x[:2])
    np.testing.assert_allclose(oracle(onnx.load(path), {"x": x})[0], abs(np.fft.rfft(x)), 1e-4)
    for function, example in ((jn.fft, x), (jn.abs, Z)):
        with pytest.raises(jn.UnsupportedError, match="cannot export the complex"):
            jn.export(function, path, example)


@pytest.mark.parametrize("node", ["Relu(z)", "Mul(z, z)", "NonZero(z)", "Cast<to = 1>(z)"])
def test_a_node_that_needs_both_parts_is_refused_at_load(node):
    with pytest.raises(jn.UnsupportedError, match=r"cannot take the complex \['z'\]"):
        jn.load(parsed_with(f"mixes (complex64[2] z) => (y) {{ y = {node} }}"))


def test_a_bad_input_is_named():
    with pytest.raises(jn.InputError, match=r"missing input 'z'$"):
        moves().run({"mask": MASK})
    with pytest.raises(jn.DTypeError, match="'z' is not an array of numbers"):
        moves().run({"z": "text", "mask": MASK})
    with pytest.raises(jn.DTypeError, match="'z' must be complex64, but it is float32"):
        moves().run({"z": Z.real, "mask": MASK})
    with pytest.raises(jn.DTypeError, match="'mask'"):
        moves().run({"z": Z, "mask": Z[0]})
