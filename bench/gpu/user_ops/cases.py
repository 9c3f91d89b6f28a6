"""Each op with its twin in PyTorch, and with inputs of a GPU's size."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

from bench.gpu.user_ops import kinds, peers
from bench.user_ops import first, gemms, geometry, held_out
from bench.user_ops.case import Operands
from bench.user_ops.peers import first as first_peers
from bench.user_ops.peers import held_out as held_out_peers


@dataclass(frozen=True)
class GpuCase:
    """`op(*inputs(), **statics)` is timed beside `twin`, which takes the same arguments."""

    op: Callable[..., Any]
    twin: Callable[..., Any]
    inputs: Callable[[], Operands]
    statics: Mapping[str, int] = field(default_factory=dict)
    flex: Callable[..., Callable[..., Any]] | None = None  # as in `peers.FLEX`
    tables: int = 0  # the last operands, which get no gradient although they are floats
    differentiable: bool = True
    peer_loops: bool = False  # a long Python loop, which torch.compile cannot take in useful time

    @property
    def sides(self) -> tuple[str, ...]:
        """What is timed: the op alone, and the op with its gradient."""
        return ("forward", "gradient") if self.differentiable else ("forward",)


_SIZES = {
    "attention": {"heads": 32, "length": 2048},
    "online_attention": {"heads": 32, "length": 2048},
    "swa_alibi": {"heads": 16, "length": 4096},
    "doc_attention": {"heads": 16, "length": 4096},
    "rope": {"batch": 8, "heads": 32, "length": 2048, "width": 128},
    "linear_ce": {"rows": 4096, "width": 1024, "classes": 32768},
    "moe": {"tokens": 16384, "width": 1024, "outputs": 1024},
    "int4_matmul": {"rows": 16, "width": 4096, "outputs": 4096},
    "deform_conv": {"batch": 16, "channels": 128, "size": 65},
    "bilateral": {"size": 1024},
    "chamfer": {"points": 16384},
    "splat": {"gaussians": 1024, "size": 256},
    "nbody": {"bodies": 8192},
    "mamba": {"batch": 8, "length": 512, "width": 1024},
    "deltanet": {"heads": 64, "length": 512},
    "soft_dtw": {"batch": 256},
    "heat": {"size": 1024},
    "spmm": {"rows": 200_000, "width": 128},
    "segment_softmax": {"edges": 3_200_000, "segments": 200_000},
    "histogram": {"count": 64_000_000},
    "graph_attention": {"nodes": 100_000, "width": 64},
    "max_sim": {"queries": 64, "passages": 512, "width": 128},
    "chebyshev": {"rows": 16384, "channels": 1024},
    "block_sparse_attention": {"heads": 16, "blocks": 64},
    "prefix_attention": {"heads": 32, "groups": 8, "length": 2048},
    "multi_lora": {"tokens": 16384, "width": 2048},
    "radial_kan": {"rows": 8192, "width": 512},
    "gated_linear_attention": {"heads": 32, "length": 2048},
    "codebook_entropy": {"rows": 8192, "codes": 8192},
    "cost_volume": {"batch": 8, "channels": 96, "size": 128},
}
_STATICS = {"splat": {"size": 256}, "segment_softmax": {"n": 200_000}}


def _enlarged(cases: Mapping[str, Any], twins: Any) -> dict[str, GpuCase]:
    return {
        name: GpuCase(
            case.op,
            getattr(twins, name),
            partial(case.inputs, **_SIZES[name]),
            _STATICS.get(name, {}),
            differentiable=case.differentiable,
            peer_loops=case.peer_loops,
        )
        for name, case in cases.items()
    }


def _deform_conv_inputs(**sizes: int) -> Operands:
    """Among so many offsets, some would otherwise round onto a pixel."""
    x, offsets, w = geometry.deform_conv_inputs(**sizes)
    return x, kinds.between_pixels(offsets), w


def _kind(name: str, inputs: Callable[[], Operands], tables: int = 0) -> dict[str, GpuCase]:
    op, twin = getattr(kinds, name), getattr(peers, name)
    return {name: GpuCase(op, twin, inputs, flex=peers.FLEX.get(name), tables=tables)}


_FIRST = _enlarged(first.CASES, first_peers)
_FIRST["deform_conv"] = replace(
    _FIRST["deform_conv"], inputs=partial(_deform_conv_inputs, **_SIZES["deform_conv"])
)

SETS = {
    "kinds": {
        **_kind("capped_window", kinds.attention_inputs),
        **_kind("recurrence", kinds.recurrence_inputs),
        "experts": GpuCase(gemms.moe, peers.experts, kinds.experts_inputs),
        **_kind("sampling", kinds.sampling_inputs),
        **_kind("neighbour_sum", kinds.neighbour_sum_inputs),
        **_kind("nearest", kinds.nearest_inputs),
        **_kind("norm_rope", kinds.norm_rope_inputs, tables=2),
        "int4_row": replace(
            _FIRST["int4_matmul"], inputs=partial(gemms.int4_matmul_inputs, 1, 4096, 14336)
        ),
    },
    "masks": {
        **_kind("causal", kinds.attention_inputs),
        **_kind("window", kinds.attention_inputs),
        **_kind("documents", kinds.documents_inputs),
    },
    "first": _FIRST,
    "held-out": _enlarged(held_out.CASES, held_out_peers),
}
CASES = {name: case for cases in SETS.values() for name, case in cases.items()}
