"""Every transformation from a trace to the kernels that a backend schedules, in order.

    trace --graph_of--> Graph --fuse--> kernels over nodes --assign_layouts--> flat kernels

`JITNET_DEBUG=passes` prints the IR after each pass, and `OPTIONS.verify` checks it.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

from jitnet.compiler.analysis.attention import consumers_of
from jitnet.compiler.ir.dump import dump
from jitnet.compiler.ir.graph import Node
from jitnet.compiler.ir.kernel import Graph, Steps
from jitnet.compiler.ir.verify import StepVerifier, verify_graph
from jitnet.compiler.options import OPTIONS
from jitnet.compiler.passes.attention.backward import flash_backward
from jitnet.compiler.passes.attention.block_mask import summarize_masks
from jitnet.compiler.passes.attention.pointwise import pointwise_attention
from jitnet.compiler.passes.attention.split_keys import split_keys
from jitnet.compiler.passes.batch_tiling import tile_batch
from jitnet.compiler.passes.canonicalize import Canonicalizer, canonicalize
from jitnet.compiler.passes.dependency_levels import schedule_levels
from jitnet.compiler.passes.fusion.concatenations import concatenate_in_place
from jitnet.compiler.passes.fusion.fuse import Fuser, fuse
from jitnet.compiler.passes.fusion.gemvs import fuse_gemvs
from jitnet.compiler.passes.fusion.horizontal import fuse_small_maps
from jitnet.compiler.passes.fusion.rows import fuse_rows
from jitnet.compiler.passes.fusion.scans import fuse_scans
from jitnet.compiler.passes.fusion.siblings import fuse_siblings
from jitnet.compiler.passes.hoist_checks import hoist_checks
from jitnet.compiler.passes.in_place.aliasing import alias_buffers
from jitnet.compiler.passes.in_place.atomicity import protect_inputs
from jitnet.compiler.passes.kernel_sharing import share_kernels
from jitnet.compiler.passes.launch_cse import merge_duplicate_launches
from jitnet.compiler.passes.launch_order import hoist_output_kernels
from jitnet.compiler.passes.layout import flatten, loop_order, packing, split_k, transposing
from jitnet.compiler.passes.layout.driver import assign_layouts
from jitnet.compiler.passes.layout.implicit_gemm import pack_channels
from jitnet.compiler.passes.layout.integer_gemm import use_integer_gemm
from jitnet.compiler.passes.layout.interleaved import reduce_by_columns
from jitnet.compiler.passes.layout.leaves import pack_leaves
from jitnet.compiler.passes.layout.online_softmax import split_softmax
from jitnet.compiler.passes.layout.phases import split_phases
from jitnet.compiler.passes.layout.staging import stage_result
from jitnet.compiler.passes.legalize_dtypes import legalize_dtypes
from jitnet.compiler.passes.mixed_precision import apply_mixed_precision
from jitnet.compiler.passes.parallel.balance import balance_ragged_reductions
from jitnet.compiler.passes.parallel.fixed_point import use_fixed_point
from jitnet.compiler.passes.parallel.grouped import pad_groups
from jitnet.compiler.passes.parallel.ragged import flatten_ragged_scatters
from jitnet.compiler.passes.parallel.scans import chunk_scans
from jitnet.compiler.passes.parallel.scatters import sort_scatters, stage_updates
from jitnet.compiler.passes.parallel.selections import split_selections
from jitnet.compiler.passes.parallel.sorts import split_sorts
from jitnet.compiler.passes.private_states import mark_private_states
from jitnet.compiler.passes.record import record_patterns
from jitnet.compiler.passes.row_padding import pad_rows
from jitnet.compiler.passes.tiling.blocks import tile_rows
from jitnet.compiler.passes.tiling.grouped import group_gemms
from jitnet.compiler.passes.tiling.loops import bind_runtime_sizes
from jitnet.compiler.passes.tiling.scores import tile_scores
from jitnet.compiler.passes.winograd.rewrite import winograd
from jitnet.compiler.symbolic.shape_env import ShapeGuards
from jitnet.compiler.target import CostModel

CANONICAL_RULES = (
    Canonicalizer.inline_view,
    Canonicalizer.inline_decoder,
    Canonicalizer.fold_constant,
    Canonicalizer.fold_reused_constants,
    Canonicalizer.merge_duplicate,
    Canonicalizer.eliminate_broadcast,
    Canonicalizer.hoist_invariants,
    Canonicalizer.store_narrow,
    Canonicalizer.reduce_codes,
    Canonicalizer.unmask_invariants,
    Canonicalizer.extend_concatenation,
    Canonicalizer.inline_splat,
    Canonicalizer.share_result,
    Canonicalizer.allocate_loop_buffers,
)
"""Each node is cloned, which merges equal symbols, expands derived primitives and outlines
reductions. Then the first of these that applies rewrites it."""

FUSION_RULES = (
    Fuser.inline,
    Fuser.flash_attention,
    Fuser.store_from_consumer,
    Fuser.store_with_sibling,
    Fuser.materialize,  # which splits concatenations and grouped axes
)
"""From the outputs backwards, the first of these that applies places each `Compute` node."""

LAYOUT_REWRITES = (
    stage_result,
    split_phases,
    loop_order.split_divided_loops,
    summarize_masks,
    use_integer_gemm,
    winograd,
    pack_leaves,
    pack_channels,
    packing.pack_a,
    packing.pack_b,
    transposing.stage_crowded,
    transposing.pack_gathered,
    transposing.pack_scattered,
    transposing.pack_pairwise,
    reduce_by_columns,
    packing.pad_windows,
    split_softmax,
    split_k.split_reduction,
    loop_order.order_loops,
    transposing.pack_reused,
    transposing.pack_rows,
    transposing.pack_scanned,
    flatten.assign_strides,
    flatten.clamp_atomics,
    flatten.flatten,
    flatten.merge_axes,
)
"""Each launch goes through all of these before the next, since they read the strides so far."""


def graph_of(inputs: Sequence[Node], outputs: Sequence[Node], guards: ShapeGuards) -> Graph:
    """The canonical, device-independent graph of a trace. It is valid wherever `guards` hold."""
    graph = canonicalize(inputs, outputs, guards.solution(), CANONICAL_RULES)
    dump("canonicalize", graph)
    if OPTIONS.verify:
        verify_graph("canonicalize", graph)
    return graph


def lower(graph: Graph, cost_model: CostModel) -> Steps:
    """The launches that compute `graph` on the device that `cost_model` describes."""
    outputs, verifier = [node for node, _ in graph.outputs], StepVerifier(graph)

    def run(transform: Callable[..., Steps], *args: object) -> Steps:
        steps = transform(*args)
        dump(transform.__name__, steps)
        if OPTIONS.verify:
            verifier.verify(transform.__name__, steps)
        return steps

    consumers = consumers_of(outputs)
    flash_gemms = flash_backward(consumers, cost_model)
    flash_gemms |= pointwise_attention(consumers, flash_gemms, cost_model)
    steps = run(fuse, consumers, flash_gemms, cost_model, FUSION_RULES)
    steps = run(concatenate_in_place, steps, outputs)
    steps = run(hoist_output_kernels, steps, set(outputs))
    steps = run(apply_mixed_precision, steps, outputs, cost_model)
    steps = run(split_keys, steps, cost_model)
    steps = run(group_gemms, steps, cost_model)
    steps = run(fuse_scans, steps, outputs, cost_model)
    if cost_model.is_simt:
        steps = run(tile_scores, steps, outputs)
        steps = run(pad_groups, steps)
    steps = run(tile_rows, steps, outputs, cost_model)
    steps = run(fuse_siblings, steps)
    steps = run(tile_batch, steps, outputs, cost_model)
    if cost_model.is_simt:
        steps = run(fuse_rows, steps, outputs, cost_model)
        steps = run(balance_ragged_reductions, steps)
        steps = run(split_selections, steps, cost_model)
        steps = run(flatten_ragged_scatters, steps)
        steps = run(stage_updates, steps)
        steps = run(use_fixed_point, steps)
        steps = run(sort_scatters, steps)
        steps = run(split_sorts, steps)
        steps = run(chunk_scans, steps, cost_model)
        steps = run(pad_rows, steps, outputs)
    steps = run(assign_layouts, steps, graph, cost_model, LAYOUT_REWRITES)
    steps = run(merge_duplicate_launches, steps)
    steps = run(mark_private_states, steps, outputs)
    if cost_model.is_simt:
        steps = run(hoist_checks, steps, set(graph.inputs))
    steps = run(alias_buffers, steps, graph, cost_model)
    if graph.donations and graph.is_atomic:
        steps = run(protect_inputs, steps, graph.inputs, [outputs[n] for n in graph.recycled])
    steps = run(legalize_dtypes, steps)
    steps = run(share_kernels, steps)
    steps = run(bind_runtime_sizes, steps)
    steps = run(record_patterns, steps)
    if cost_model.is_simt:
        steps = run(fuse_gemvs, steps, {*graph.inputs, *outputs}, cost_model)
        steps = run(schedule_levels, steps, set(outputs))
        steps = run(fuse_small_maps, steps)
    return steps
