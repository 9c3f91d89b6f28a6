"""A symbolic size gives what the integer that it stands for would."""

import pytest
from jitted_and_plain import JittedAndPlain

# Each row is a number that is computed from the size `n`, and whether it leaves `n` symbolic.
USES = [
    ("isinstance(n, int) + isinstance(n / 2, float) + isinstance(n, float)", True),
    ("n ** 2 + (n << 3) + (n >> 1) + n ** -1 + n ** 0.5 + (n / 2 > 30)", True),
    ("print(x.shape, n) or n", True),
    ("type(n) is int", False),
    ("1 / 2 ** n * 1e18", False),
    ("(1 << n) % 1000", False),
    ("n ** 12 % 1000", False),
    ("n * 6364136223846793005 % 1000", False),
    ("len(str(n) + repr(n / 8) + f'{n:b}' + str(x.shape))", False),
    ("{'60': 1, '62': 2, '64': 3, '100': 4}[str(n)]", False),
    ("(np.arange(3) * n).sum() + (n * np.ones(2)).sum()", False),
    ("n.bit_length() + (n / 4).is_integer() + copy.deepcopy(n) + abs(n * 1j)", False),
    ("np.arange(200.0)[:n].sum() + len([0] * n) + math.ceil(n / 8)", False),
]


@pytest.mark.parametrize(("number", "is_symbolic"), USES)
def test_a_size_acts_as_an_integer(number, is_symbolic):
    program = JittedAndPlain(f"def f(x): n = x.shape[0]; return x * ({number})")
    traces = sum(program.check(length)[1] for length in (60, 62, 64, 100))
    assert traces == 2 or not is_symbolic


def test_a_number_that_is_computed_from_sizes_comes_back_as_a_number():
    program = JittedAndPlain("def f(x): return x.shape[0] / 2, x.shape[0] // 2")
    for length in 3, 5, 7:
        program.check(length)
        assert list(map(type, program.fast(program.plain["np"].ones(length)))) == [float, int]


def test_a_wide_integer_divides_floats():
    program = JittedAndPlain("def f(x): return x / 2 ** x.shape[0]")
    assert [program.check(length)[0][0] for length in (60, 64, 70)] == [2**-60, 2**-64, 2**-70]
