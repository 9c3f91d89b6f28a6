"""MatMul, Gemm and Einsum against onnxruntime."""

import numpy as np
from hypothesis import given
from hypothesis import strategies as st
from onnx_models import check_model, check_node, node_model, normal
from sampling import examples

flags = st.integers(0, 1)


@examples(8)
@given(flags, flags, st.sampled_from([(), (5,), (3, 1), (3, 5)]), st.sampled_from([1.0, 0.0, -0.5]))
def test_gemm(flip_a, flip_b, addend, beta):
    a, b = normal(*(3, 4)[:: 1 - 2 * flip_a]), normal(*(4, 5)[:: 1 - 2 * flip_b])
    check_node(
        "Gemm", a, b, normal(*addend), transA=flip_a, transB=flip_b, alpha=2.0, beta=beta, opset=7
    )


def test_matmul_of_large_integers_is_exact():
    check_node("MatMul", np.array([[2**40 + 1, 3]]), np.array([[2**20 + 1], [5]]))


def test_matmul_follows_changing_shapes():
    model, _ = node_model("MatMul", normal(2, 3, 4), normal(4, 5), dynamic=True)
    sizes = [(2, 3, 4, 5), (3, 17, 9, 33), (1, 1, 20, 1), (2, 0, 3, 2), (4, 7, 1, 18)]
    feeds = [{"input0": normal(n, i, k), "input1": normal(k, j)} for n, i, k, j in sizes]
    check_model(model, *feeds, atol=1e-5)


def test_einsum():
    check_node("Einsum", normal(2, 3, 4), normal(2, 5, 4), equation="bid,bjd->bij", opset=12)
