"""The compiler's switches and thresholds that tests and the fuzzer change, in one object.

They are read when a plan is lowered, and are no part of a cache key: set them before tracing.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any


@dataclass(slots=True)
class Options:
    """The defaults are what users get."""

    verify: bool = False
    """Whether the IR is checked after each pass."""
    min_launches_to_hoist_checks: int = 200
    """The plan length from which a few more launches cost nothing."""
    min_donated_bytes: int = 1 << 14
    """The size from which an atomic step's elementwise update overwrites its donor."""
    max_merged_map: int = 1 << 13
    """The most elements of a pointwise kernel that a GPU merges with others of its level."""
    level_bytes: int = 1 << 26
    """The bytes of intermediates that the launches which join a dependency level may write."""
    block_rows: int = 64
    """The rows in a block of a masked or tiled GEMM."""
    block_columns: int = 32
    """The columns that a mask lets a block skip at a time."""
    min_masked_length: int = 256
    """The length of an axis from which its masked blocks are skipped."""
    min_group_work: int = 16
    """A row's multiply-adds, for each group, from which rows are sorted into groups."""
    max_padding: int = 16
    """How many times its operands' size a gradient may pad ragged rows to, before it packs them."""

    winograd_tiles: Sequence[int] = (2, 4)
    """The output tile sizes that Winograd convolution may use on the CPU."""
    winograd_transposing: int = 2
    """The extra cost of the transforms, in multiples of it, for each channels-first operand."""
    force_winograd: bool = False
    """Whether every 3 x 3 convolution takes the first of those, whatever it costs."""
    llc_bytes: int = 16 << 20
    """The most bytes of one value that the last-level cache can be relied on to hold."""
    max_gemm_k: int = 1536
    """The K up to which both operands of a CPU tile stay in cache."""
    min_unstored_operand: int = 1 << 17
    """The elements from which a GEMM's B is computed as it is packed, and not stored first."""
    min_rounded_result: int = 1 << 16
    """The elements from which a value is stored after it is rounded to 16 bits, and not before."""
    min_encoded: int = 64
    """The elements from which a constant that decodes smaller ones is not folded."""
    min_encoded_operand: int = 1 << 14
    """The elements from which such a GEMM operand also stays encoded in its panels."""
    min_phase_work: int = 1 << 20
    """The multiplications from which a transposed convolution gets a kernel for each phase."""
    min_column_bytes: int = 1 << 20
    """The size of a matrix from which the reduction of its columns is split."""
    column_split: int = 64
    """The rows in each such split."""
    prefetch_stride: int = 2 << 10
    """The stride in bytes from which the hardware prefetcher no longer follows."""
    min_transpose: int = 1 << 10
    """The elements from which an in-register transpose repays its longer code."""
    min_reordered: int = 1 << 14
    """The elements from which a norm or a scan repays more kernels, to read memory in order."""
    time_slice_work: int = 1 << 30
    """The simple operations between checks for signals: about a tenth of a second."""

    min_chunked_scan: int = 512
    """The steps from which a GPU runs a scan, or a fold like an argmin, in parallel chunks."""
    min_row_scan: int = 64
    """The steps from which several threads share each row of an associative scan."""
    max_row_scan: int = 1 << 13
    """The steps up to which they do so without chunks, however few the rows."""
    min_shared_transpose: int = 1 << 16
    """The elements from which a GPU transposes through shared memory."""
    min_streamed: int = 1 << 20
    """The elements from which a GPU kernel's time goes to moving them, and not to its launch."""
    softmax_chunk: int = 1 << 13
    """The elements in each chunk of a GPU's softmax, if its rows are at least sixteen chunks."""
    min_packed_reads: int = 1 << 20
    """The elements that a GPU's GEMM would gather or convert, from which it packs them first."""
    large_gemm_side: int = 512
    """The M and N from which it also pads or transposes an operand that could be read in place."""
    min_gemv_length: int = 64
    """The N and K from which a few rows times constant weights get a schedule of their own."""
    min_parallel_updates: int = 1 << 12
    """The terms from which a GPU shares out a scatter or a ragged reduction, in more kernels."""
    ragged_chunk: int = 128
    """The terms of a ragged row that a GPU reduces apart from the rest."""
    min_block_mask: int = 512
    """The keys from which a GPU first summarizes an irregular mask for each block of scores."""
    key_chunk: int = 128
    """The keys of one task, in attention with few queries."""
    score_block_bytes: int = 1 << 27
    """The scores that a GPU recomputes at a time for the gradient of a bias."""
    sort_tile: int = 4096
    """The keys that each block takes in a radix sort."""
    gemm_tiles: Mapping[str, Sequence[tuple[int, int, int, int]]] = field(default_factory=dict)
    """For an MMA atom, the (m, n, threads, stages) to consider instead of the backend's."""
    persistent_tiles: Sequence[tuple[int, int]] = ()
    """Likewise the (m, n) of the persistent GEMM."""
    force_persistent: bool = False
    """Whether the persistent GEMM is taken wherever it is supported."""
    persistent_blocks: int | None = None
    """Its grid size. By default it is the SM count."""
    full_grid: int | None = None
    """The threads that fill the GPU, in place of the depthwise and scatter kernels' own figures."""

    @contextlib.contextmanager
    def override(self, **values: Any) -> Iterator[None]:
        """Sets options for the length of a `with` block."""
        old = {name: getattr(self, name) for name in values}
        try:
            for name, value in values.items():
                setattr(self, name, value)
            yield
        finally:
            for name, value in old.items():
                setattr(self, name, value)


OPTIONS = Options()
