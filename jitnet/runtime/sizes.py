"""Size programs: a plan's size expressions as straight-line code over a list of numbers."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from jitnet.backends.protocol import Sizes
from jitnet.compiler.ir.dtypes import as_dtype
from jitnet.compiler.ir.integer_ops import ON_INTEGERS
from jitnet.utils.lazy import LazyModule

if TYPE_CHECKING:
    from jitnet.compiler.ir import primitives
else:
    primitives = LazyModule("jitnet.compiler.ir.primitives")

SYMBOL, POLYNOMIAL, INTEGER_OP, PRIMITIVE = range(4)
"""The opcodes. Their operands are a symbol's number; (coefficient, factors) for each term;
(op, arguments); and (op, arguments, their types, the result's type)."""


class SizeProgram(NamedTuple):
    """Computes `Sizes` from the values of a call's symbols."""

    initial: tuple[Any, ...]
    """The constants, in their positions."""
    instructions: tuple[tuple[int, int, Any], ...]
    """Each is the position of its result, an opcode, and operands."""

    def __call__(self, numbers: Sequence[int]) -> Sizes:
        sizes = Sizes(self.initial)
        sizes.numbers = numbers
        for target, opcode, operands in self.instructions:
            if opcode == POLYNOMIAL:
                value = 0
                for term, factors in operands:
                    for factor in factors:
                        term *= sizes[factor]
                    value += term
            elif opcode == SYMBOL:
                value = numbers[operands]
            elif opcode == INTEGER_OP:
                value = ON_INTEGERS[operands[0]](*sizes.shape(operands[1]))
            else:
                op, arguments, types, result = operands
                arrays = [*map(np.asarray, sizes.shape(arguments), map(as_dtype, types))]
                value = primitives.calculate(op, arrays, as_dtype(result)).item()
            sizes[target] = value
        return sizes
