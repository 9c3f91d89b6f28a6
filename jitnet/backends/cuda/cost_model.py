"""How a GPU likes its work to be cut: into very many pieces, each read in whole vectors."""

from __future__ import annotations

from dataclasses import dataclass

from jitnet.backends.cuda.codegen import depthwise
from jitnet.backends.cuda.codegen.attention import config
from jitnet.backends.cuda.codegen.gemm import config as tilings
from jitnet.backends.cuda.codegen.gemm import persistent_config
from jitnet.backends.cuda.codegen.gemm.config import Problem
from jitnet.backends.cuda.targets import SM_COUNT, VECTOR, Target
from jitnet.compiler.analysis.attention import Attention, BackToBackGemm
from jitnet.compiler.analysis.contraction import Contraction, match_depthwise
from jitnet.compiler.analysis.convolution import Conv3x3
from jitnet.compiler.analysis.loops import trip_count
from jitnet.compiler.ir.expr import ONE, TRUE, Const, Expr, Reduce, Var, loads, variables
from jitnet.compiler.ir.graph import Precision
from jitnet.compiler.ir.kernel import Kernel
from jitnet.compiler.symbolic import index, polynomials
from jitnet.compiler.target import Operand, Repacking

_LONG, _LARGE = 1 << 10, 1 << 17  # steps of one sum, and of all, from which parts can pay
_ENOUGH_ROWS = 256  # each takes a block
_ENOUGH_COLUMNS = 1 << 14  # each takes one lane of a thread
_MIN_SPLIT, _MAX_SPLITS, _MAX_PARTIALS = 128, 2048, 1 << 18
_MIN_DEPTHWISE_SPLIT, _DEPTHWISE_PARTIALS = 32, 1 << 20  # a thread takes many of those at once
_DYNAMIC_SPLIT = 1 << 13  # steps of a part, where the whole is not known until run time
_LAUNCH = 4000  # cycles that one more kernel costs
_WORTH_A_COPY = 1 << 20  # elements that tiles would otherwise gather or convert


@dataclass
class CudaCostModel:
    """See `compiler.cost_model`."""

    target: Target
    is_simt = has_flash_backward = True

    def needs_split_reduction(self, reduction: Expr, outputs: int) -> bool:
        """A long reduction with few results. One that does not follow memory needs more of them."""
        if not isinstance(reduction, Reduce):
            return False
        steps = trip_count(reduction.over)
        [var, *others] = reduction.over
        is_row = not others and any(var in x.index[-1].free for x in loads(reduction) if x.index)
        enough = _ENOUGH_ROWS if is_row else _ENOUGH_COLUMNS
        return steps >= _LONG and outputs < enough and outputs * steps >= _LARGE

    def underutilizes(self, rows: int, length: int) -> bool:
        """A row gets one block at most."""
        return rows < _ENOUGH_ROWS // 4 and length >= _LARGE // 2

    def exceeds_llc(self, item: int, batch: int) -> bool:
        """It takes a whole batch to fill the device."""
        return False

    def supports_flash_attention(self, whole: BackToBackGemm, precision: Precision) -> bool:
        """In half, on warpgroups."""
        is_profitable = isinstance(whole, Attention) or config.is_profitable(whole)
        return is_profitable and bool(config.operand_types(whole, precision, self.target))

    def is_skinny_gemm(self, kernel: Kernel, gemm: Contraction) -> bool:
        """As in a convolution whose groups have a few channels each."""
        return Problem.of(kernel, gemm).is_skinny_gemm

    def winograd_tile(self, whole: Conv3x3) -> int | None:
        """Arithmetic is cheaper here than the passes over memory that would spare it."""
        return None

    def repacking(self, kernel: Kernel, gemm: Contraction, operand: Operand) -> Repacking | None:
        """A factor that tiles read often and cannot copy as it is, if they could copy it then."""
        load, offset, inner, is_left = operand
        options = list(tilings.options(kernel, gemm, self.target))
        if not options or (gemm.is_prepacked and not is_left) or not self.target.has_tensor_cores:
            return None
        _, dtype = tilings.select_atom(kernel, gemm, self.target)
        lanes, own = VECTOR // dtype.itemsize, gemm.m if is_left else gemm.n
        whole = [var for var in (inner, *reversed(own)) if index.is_multiple(var.extent, lanes)]
        if inner in whole and persistent_config.wants_k_major(kernel, gemm, self.target):
            whole = [inner]
        present = [var for var in whole if _is_vectorized(offset, var, lanes, load.mask)]
        if not whole or (present and load.dtype == dtype):
            return None
        problem = Problem.of(kernel, gemm)
        tiling = min(options, key=problem.cycles)
        read = problem.tiles(tiling) * problem.k * (tiling.m if is_left else tiling.n)
        is_reused = load.mask is not TRUE or read >= 2 * trip_count(variables(load))
        is_profitable = is_reused and read >= _WORTH_A_COPY
        return Repacking(dtype, (present or whole)[0]) if is_profitable else None

    def split_length(
        self, kernel: Kernel, reduction: Reduce, gemm: Contraction | None, stride: int
    ) -> int | None:
        """Parts that give every multiprocessor something to do."""
        steps, outputs = trip_count(reduction.over), trip_count(kernel.axes)
        if gemm and (options := list(tilings.options(kernel, gemm, self.target))):
            splits = _split_k_factor(Problem.of(kernel, gemm), options)
            return steps // splits if splits > 1 else None
        if steps >= _MIN_SPLIT and match_depthwise(kernel):
            return _depthwise_split(steps, outputs)
        if self.needs_split_reduction(reduction, outputs):
            return max(_MIN_SPLIT, steps // _MAX_SPLITS, steps * outputs // _MAX_PARTIALS)
        known = all(isinstance(var.extent, Const) for var in reduction.over)
        return _DYNAMIC_SPLIT if outputs < 4 and not known else None


def _is_vectorized(offset: Expr, var: Var, lanes: int, mask: Expr) -> bool:
    is_unit = polynomials.stride(offset, var) is ONE and var not in mask.free
    return is_unit and index.is_multiple(polynomials.sub(offset, var), lanes)


def _depthwise_split(steps: int, outputs: int) -> int | None:
    """The steps in each part of a window's long sum, as in the gradient of its weights."""
    length = max(steps // _MAX_SPLITS, steps * outputs // _DEPTHWISE_PARTIALS, _MIN_DEPTHWISE_SPLIT)
    length = min(length, depthwise.MAX_REDUCTION)
    return length if 2 * length <= steps or steps > depthwise.MAX_REDUCTION else None


def _split_k_factor(problem: Problem, options: list[tilings.TileConfig]) -> int:
    """Into how many parts the depth is best cut, counting the kernel that adds them up."""

    def cycles(splits: int) -> float:
        cut = problem._replace(batch=problem.batch * splits, k=problem.k // splits)
        adding = _LAUNCH + cut.batch * cut.m * cut.n / (2 * SM_COUNT)
        return min(map(cut.cycles, options)) + adding * (splits > 1)

    counts = (1, 2, 3, 4, 6, 8, 9, 12, 16, 32, 64, 128, 256)
    return min((n for n in counts if n == 1 or problem.k // n >= _MIN_SPLIT), key=cycles)
