"""The GPU's answers to the compiler's passes: when to split reductions and to repack operands."""

from __future__ import annotations

from dataclasses import dataclass

from jitnet.backends.cuda.codegen import depthwise
from jitnet.backends.cuda.codegen.attention import select as attention
from jitnet.backends.cuda.codegen.gemm import config as tilings
from jitnet.backends.cuda.codegen.gemm import gemv, persistent_config
from jitnet.backends.cuda.codegen.gemm.config import Problem
from jitnet.backends.cuda.targets import VECTOR, Target
from jitnet.compiler.analysis.attention import BackToBackGemm
from jitnet.compiler.analysis.contraction import Contraction, match_depthwise, scrambles_b
from jitnet.compiler.analysis.convolution import Conv3x3
from jitnet.compiler.analysis.loops import trip_count
from jitnet.compiler.analysis.quantized import QuantizedGemm, as_quantized
from jitnet.compiler.ir.dtypes import DType
from jitnet.compiler.ir.expr import ONE, TRUE, Const, Expr, Reduce, Var, loads, variables
from jitnet.compiler.ir.graph import Precision, source_of
from jitnet.compiler.ir.kernel import Kernel
from jitnet.compiler.options import OPTIONS
from jitnet.compiler.symbolic import build, index, polynomials
from jitnet.compiler.symbolic.shape_env import estimate
from jitnet.compiler.symbolic.value_ranges import Range, byte_type
from jitnet.compiler.target import Operand, Repacking

_LONG, _LARGE = 1 << 10, 1 << 17  # trip counts of one reduction and of all, to be worth a split
_LONG_ROW = 1 << 15  # contiguous elements that one block reduces in the time of a launch
_COLUMNS_PER_BLOCK = 64  # at one lane of a thread each
_MIN_SPLIT, _MAX_SPLITS, _MAX_PARTIALS = 128, 2048, 1 << 18
_MIN_PART = 512  # terms of a plain reduction's split; several threads share them
_MIN_DEPTHWISE_SPLIT, _DEPTHWISE_PARTIALS = 32, 1 << 20  # a thread computes many at once
_ROW_SPLIT = 1 << 13  # contiguous elements that give each thread of a block a few vectors
_DYNAMIC_SPLIT = 1 << 13  # the length of a split, where the trip count is symbolic
_LAUNCH = 4000  # cycles that one more kernel costs


@dataclass
class CudaCostModel:
    """Implements the protocol in `compiler.target`."""

    target: Target
    is_simt = has_flash_backward = True
    has_runtime_sizes = packs_b = has_block_dots = False

    def __post_init__(self) -> None:
        self.threads = OPTIONS.full_grid or self.target.sm_count * 1024

    @property
    def _enough_rows(self) -> int:
        """The rows that fill the GPU at one block each: the first power of two to cover its SMs."""
        return 1 << (self.target.sm_count - 1).bit_length()

    def needs_split_reduction(self, reduction: Expr, outputs: int) -> bool:
        """True for a long reduction with few outputs. A strided one needs more outputs."""
        if not isinstance(reduction, Reduce):
            return False
        steps = trip_count(reduction.over)
        [var, *others] = reduction.over
        if not others and any(var in x.index[-1].free for x in loads(reduction) if x.index):
            return steps >= _LONG_ROW and outputs < self._enough_rows
        is_few = outputs < self._enough_rows * _COLUMNS_PER_BLOCK
        return steps >= _LONG and is_few and outputs * steps >= _LARGE

    def underutilizes(self, rows: int, length: int) -> bool:
        """True for a few long rows, since a row gets at most one block."""
        return rows < self._enough_rows // 4 and length >= _LARGE // 2

    def exceeds_llc(self, sample: int, batch: int) -> bool:
        """Always False: batch tiling would leave SMs idle."""
        return False

    def supports_flash_attention(self, match: BackToBackGemm, precision: Precision) -> bool:
        """True on a target with tensor cores, if the head sizes fit its shared memory."""
        return attention.is_supported(match, precision, self.target)

    def is_skinny_gemm(self, kernel: Kernel, gemm: Contraction) -> bool:
        """True for many tiny GEMMs, as in a convolution with a few channels per group."""
        return Problem.of(kernel, gemm).is_skinny_gemm

    def is_gemv(self, kernel: Kernel, gemm: Contraction) -> bool:
        """True for up to four rows, or eight if the weights are encoded."""
        return gemv.suits(kernel, gemm)

    def as_integer_gemm(self, kernel: Kernel, gemm: Contraction) -> QuantizedGemm | None:
        """One without blocks that runs on tensor cores. A GEMV decodes its weights as it reads."""
        found = as_quantized(gemm)
        return found if found and not found.has_blocks and self._is_tiled(kernel, gemm) else None

    def has_byte_dot(self, a: Range, b: Range) -> bool:
        """True for any two of int8 and uint8."""
        return all(map(byte_type, (a, b)))

    def winograd_tile(self, conv: Conv3x3, transposes: int, is_inference: bool) -> int | None:
        """Always None: the transforms' memory traffic costs more than the FLOPs that they save."""
        return None

    def repacking(self, kernel: Kernel, gemm: Contraction, operand: Operand) -> Repacking | None:
        """Repacks a heavily reused operand, if that lets `cp.async` or TMA load it."""
        load, offset, inner, is_a, _ = operand
        if not self._is_tiled(kernel, gemm) or (gemm.is_prepacked and not is_a):
            return None
        dtype = self._mma_type(kernel, gemm, is_a)
        if is_a and load is build.unwidened(gemm.a) and scrambles_b(gemm, inner):
            return Repacking(dtype)
        lanes, mn = VECTOR // dtype.itemsize, gemm.m if is_a else gemm.n
        aligned = [var for var in (inner, *reversed(mn)) if index.is_multiple(var.extent, lanes)]
        if inner in aligned and persistent_config.wants_k_major(kernel, gemm, self.target):
            aligned = [inner]
        present = [var for var in aligned if _is_vectorized(offset, var, lanes, load.mask)]
        rows = (x for x in (mn, gemm.k) if len(x) == 1 and x[0] in load.index[-1:])
        row = next((var for [var] in rows if polynomials.stride(offset, var) is ONE), None)
        is_large = persistent_config.is_large(Problem.of(kernel, gemm))
        if is_large and row and not (present or index.is_multiple(row.extent, lanes)):
            is_ready = load.dtype == dtype and _is_vectorized(offset, row, lanes, load.mask)
            return None if is_ready else Repacking(dtype, row, lanes)
        windows = (i.free for i in load.index if i.free & {*mn} and i.free & {*gemm.k})
        sliding = frozenset[Expr]().union(*windows)
        along = next(iter(present or [var for var in aligned if var not in sliding]), None)
        if along is None or (present and load.dtype == dtype):
            return None
        return Repacking(dtype, along) if self._repays_copy(kernel, gemm, operand) else None

    def operand_vector(
        self, kernel: Kernel, gemm: Contraction, operand: Operand
    ) -> tuple[DType, int] | None:
        """The vectors of `cp.async`, unless the operand is in such vectors already."""
        load, offset, inner, *_ = operand
        if not self._is_tiled(kernel, gemm):
            return None
        dtype = self._mma_type(kernel, gemm, operand.is_a)
        lanes = VECTOR // dtype.itemsize
        is_whole = index.is_multiple(inner.extent, lanes)
        if is_whole and load.dtype == dtype and _is_vectorized(offset, inner, lanes, load.mask):
            return None
        return (dtype, lanes) if self._repays_copy(kernel, gemm, operand) else None

    def _is_tiled(self, kernel: Kernel, gemm: Contraction) -> bool:
        """Whether `gemm` runs in tiles, on a target with tensor cores and `cp.async`."""
        has_tiles = self.target.has_tensor_cores and any(tilings.options(kernel, gemm, self.target))
        return has_tiles and not self.is_gemv(kernel, gemm)

    def _mma_type(self, kernel: Kernel, gemm: Contraction, is_a: bool) -> DType:
        """An operand's type in shared memory."""
        dtype = tilings.select_atom(kernel, gemm, self.target)[1]
        return tilings.operand_type(gemm.a if is_a else gemm.b, dtype)

    def _repays_copy(self, kernel: Kernel, gemm: Contraction, operand: Operand) -> bool:
        load, problem = operand.load, Problem.of(kernel, gemm)
        options = tilings.options(kernel, gemm, self.target)
        tiling = min(options, key=lambda option: problem.cycles(option, self.target))
        read = problem.tiles(tiling) * problem.k * (tiling.m if operand.is_a else tiling.n)
        size = min(trip_count(variables(load)), estimate(*source_of(load).shape))
        return read >= OPTIONS.min_packed_reads and (load.mask is not TRUE or read >= 2 * size)

    def split_length(
        self, kernel: Kernel, reduction: Reduce, gemm: Contraction | None, stride: int
    ) -> int | None:
        """Returns the length of each split (split-K, for a GEMM) that fills the SMs, or None."""
        steps, outputs = trip_count(reduction.over), trip_count(kernel.axes)
        if gemm and self.is_gemv(kernel, gemm):
            return None
        if gemm and (options := list(tilings.options(kernel, gemm, self.target))):
            splits = _split_k_factor(Problem.of(kernel, gemm), options, self.target)
            return steps // splits if splits > 1 else None
        if steps >= _MIN_SPLIT and match_depthwise(kernel):
            return _depthwise_split(steps, outputs)
        if self.needs_split_reduction(reduction, outputs):
            is_row = 0 < stride <= reduction.dtype.itemsize
            least = min(_ROW_SPLIT, steps * outputs // _MAX_SPLITS) if is_row else 0
            return max(least, _MIN_PART, steps // _MAX_SPLITS, steps * outputs // _MAX_PARTIALS)
        known = all(isinstance(var.extent, Const) for var in reduction.over)
        return _DYNAMIC_SPLIT if outputs < 4 and not known else None


def _is_vectorized(offset: Expr, var: Var, lanes: int, mask: Expr) -> bool:
    is_unit = polynomials.stride(offset, var) is ONE and var not in mask.free
    return is_unit and index.is_multiple(polynomials.sub(offset, var), lanes)


def _depthwise_split(steps: int, outputs: int) -> int | None:
    """The split length for a long depthwise reduction, as in the gradient of the weights."""
    length = max(steps // _MAX_SPLITS, steps * outputs // _DEPTHWISE_PARTIALS, _MIN_DEPTHWISE_SPLIT)
    length = min(length, depthwise.MAX_REDUCTION)
    return length if 2 * length <= steps or steps > depthwise.MAX_REDUCTION else None


def _split_k_factor(problem: Problem, options: list[tilings.TileConfig], target: Target) -> int:
    """The number of K splits with the fewest cycles, counting the kernel that adds them up."""

    def cycles(splits: int) -> float:
        cut = problem._replace(batch=problem.batch * splits, k=problem.k // splits)
        adding = _LAUNCH + cut.batch * cut.m * cut.n / (2 * target.sm_count)
        return min(cut.cycles(option, target) for option in options) + adding * (splits > 1)

    counts = (1, 2, 3, 4, 6, 8, 9, 12, 16, 32, 64, 128, 256)
    return min((n for n in counts if n == 1 or problem.k // n >= _MIN_SPLIT), key=cycles)
