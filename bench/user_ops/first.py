"""The twenty ops that the compiler is tuned on, by name."""

from bench.user_ops import attention, gemms, geometry, recurrences, sparse

CASES = attention.CASES | gemms.CASES | geometry.CASES | recurrences.CASES | sparse.CASES
