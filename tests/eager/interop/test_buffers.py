"""Tensors from bytes and files, and what becomes of their memory."""

import asyncio

import ml_dtypes
import numpy as np
import pytest

import jitnet as jn

DATA = np.arange(6, dtype=np.float32).reshape(2, 3)


@pytest.mark.parametrize("dtype", ["<f4", ">f4", ">i2", "u1", ml_dtypes.bfloat16])
def test_raw_bytes_in_any_order(dtype):
    raw = bytearray(DATA.astype(dtype).tobytes())
    x = jn.frombuffer(raw, dtype, (2, -1))
    raw[:] = bytes(len(raw))
    np.testing.assert_array_equal((x * 2).numpy().astype(np.float32), DATA * 2)


def test_files(tmp_path):
    np.save(tmp_path / "x.npy", DATA.astype(">f8"))
    DATA.tofile(tmp_path / "x.bin")
    np.testing.assert_array_equal(jn.fromfile(tmp_path / "x.npy").numpy(), DATA)
    np.testing.assert_array_equal(jn.fromfile(tmp_path / "x.bin", shape=(2, 3)).numpy(), DATA)


@pytest.mark.parametrize("name", ["X.NPY", "x.npy.1", "x"])
def test_an_npy_file_is_known_by_its_contents(tmp_path, name):
    with (tmp_path / name).open("wb") as file:
        np.save(file, DATA)
    np.testing.assert_array_equal(jn.fromfile(tmp_path / name).numpy(), DATA, strict=True)


def test_an_archive_is_not_read_as_numbers(tmp_path):
    np.savez(path := tmp_path / "x.npz", x=DATA)
    with pytest.raises(jn.InputError, match=r"neither \.npy nor raw"):
        jn.fromfile(path)
    assert jn.fromfile(path, "uint8").numpy().tobytes() == path.read_bytes()


def test_bad_bytes_and_files_are_named(tmp_path):
    with pytest.raises(jn.ShapeError, match=r"24 bytes.*\(5,\)"):
        jn.frombuffer(DATA.tobytes(), shape=(5,))
    np.save(tmp_path / "pickled.npy", np.array([{}]))
    for name in ("pickled.npy", "absent.bin"):
        with pytest.raises(jn.InputError, match=name):
            jn.fromfile(tmp_path / name)


def test_reading_without_blocking():
    np.testing.assert_array_equal(asyncio.run(jn.tensor(DATA).numpy_async()), DATA)


def test_a_disposed_tensor_is_freed_and_refused():
    x = jn.tensor(DATA)
    view, doubled, before = x.reshape(3, 2), x + x, jn.memory()
    x.dispose()
    x.dispose()
    assert (jn.memory().tensors, jn.memory().bytes) == (before.tensors - 1, before.bytes - 24)
    for use in (lambda: x + x, x.numpy, x.detach, lambda: x.shape):
        with pytest.raises(jn.ArgumentError, match="disposed"):
            use()
    np.testing.assert_array_equal(view.numpy().reshape(2, 3) * 2, doubled.numpy())


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float32", "float64"])
def test_precision(dtype):
    expected = ml_dtypes.finfo(getattr(ml_dtypes, dtype, dtype))
    assert jn.finfo(dtype) == (expected.bits, float(expected.eps), float(expected.max))


def test_comparing_results():
    assert jn.testing.compare(jn.tensor([3.0, 5.0]), [3.0, 4.0]) == (0.2, 1.0, (1,))
    assert jn.testing.compare([np.nan, np.inf], [np.nan, np.inf]).relative == 0
    assert jn.testing.compare([np.nan, 1.0], [1.0, 1.0]) == (np.inf, np.inf, (0,))
    assert jn.testing.compare([], []) == (0, 0, None)
    with pytest.raises(jn.ShapeError):
        jn.testing.compare([1.0], [[1.0]])
