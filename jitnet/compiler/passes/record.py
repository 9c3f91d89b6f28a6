"""Records on each finished kernel what the backend is to generate, so that it matches nothing.

    for i, j: c[i * 8 + j] = add(a[i * 4 + k] * b[k * 8 + j] for k)
    ->  pattern = Contraction(m=(i,), n=(j,), k=(k,))

These passes change no expression. A later one that does drops the record.
"""

from __future__ import annotations

from jitnet.compiler.analysis.attention import matched
from jitnet.compiler.ir.kernel import Steps, map_kernels


def record_patterns(steps: Steps) -> Steps:
    """Sets `Kernel.pattern` for each GEMM and attention."""
    return map_kernels(matched, steps)
