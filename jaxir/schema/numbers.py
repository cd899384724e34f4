"""The ways to write the numbers of a range, as an automaton."""

import math
from dataclasses import dataclass
from fractions import Fraction
from typing import NamedTuple

from jaxir.schema.automata import Dfa, Edge, explore, union
from jaxir.schema.limits import SizeError, shared, spend
from jaxir.schema.regex import compile_regex

DIGITS = 20
"""At most this many before the point, and as many after it."""
_EXACT_DIGITS = 15  # what survives being read as a double
_UNIT = 10**DIGITS
_LARGEST = _UNIT**2 - 1


@dataclass(frozen=True)
class Number:
    """A set of numbers. A bound's second member is 0 if it is inclusive, and otherwise points inwards."""

    low: tuple[float, int] = (-math.inf, 0)
    high: tuple[float, int] = (math.inf, 0)
    integer: bool = False
    multiple_of: frozenset[Fraction] = frozenset()
    not_multiple_of: frozenset[Fraction] = frozenset()

    @property
    def is_extreme(self) -> bool:
        """Whether it may hold numbers only where they take too many digits to be written here."""
        bounds = [abs(bound) for bound, _ in (self.low, self.high) if 0 < abs(bound) < math.inf]
        return any(not 1e-3 <= bound < 10**_EXACT_DIGITS for bound in bounds)


class _Read(NamedTuple):
    """What matters about the digits so far."""

    whole: int = 0
    places: int = -1
    """Digits after the point, or -1 before it."""
    to_low: int = 0
    to_high: int = 0
    """How the digits compare with the bound's."""
    remainder: int = 0
    too_fine: bool = False
    zero: bool = False


@shared
def spell_number(number: Number) -> Dfa:
    if number == Number():
        digits = rf"(0|[1-9]\d{{0,{DIGITS - 1}}})(\.\d{{1,{DIGITS}}})?"
        return compile_regex(rf"-?{digits}([eE][+-]?\d\d?)?")
    low, high = _scaled(*number.low, 1, number.integer), _scaled(*number.high, -1, number.integer)
    parts = [_magnitudes(number, max(low, 0), high)]
    # Only a number that may be negative may be written "-0".
    if low < 0:
        parts.append(_negated(_magnitudes(number, max(-high, 0), -low)))
    if not (number.integer or number.multiple_of or number.not_multiple_of):
        parts += _scientific("", number.low[0], number.high[0])
        parts += _scientific("-", -number.high[0], -number.low[0])
    return union(parts)


def _scaled(bound: float, exclusive: int, inwards: int, integer: bool) -> int:
    """An inclusive bound in units of the last decimal place, which holds after rounding to a double too."""
    if abs(bound) >= _UNIT:
        return (1 if bound > 0 else -1) * (_LARGEST + (bound * inwards > 0))
    if integer:
        inner = math.floor(bound * inwards) + 1 if exclusive else math.ceil(bound * inwards)
        return inner * inwards * _UNIT
    double = float(bound)
    if double * inwards < bound * inwards or (exclusive and double == bound):
        double = math.nextafter(double, inwards * math.inf)
    value = Fraction(double) if abs(double) >= 2**53 else Fraction(repr(double))
    return math.ceil(value * _UNIT * inwards) * inwards


def _negated(dfa: Dfa) -> Dfa:
    edges = [[(low, high, target + 1) for low, high, target in row] for row in dfa.edges]
    return Dfa([[(ord("-"), ord("-"), 1)], *edges], [False, *dfa.labels])


def _scientific(sign: str, low: float, high: float) -> list[Dfa]:
    """One digit before the point and an exponent, for each power of ten that lies wholly in the range."""
    powers = [power for power in range(-99, 100) if low < 10.0**power and 10.0 ** (power + 1) < high]
    if not powers:
        return []
    exponents = "|".join(sorted({f"{power:{form}}" for power in powers for form in ("d", "+d", "+03d")}))
    return [compile_regex(rf"{sign}[1-9](\.\d{{1,{DIGITS}}})?[eE]({exponents.replace('+', '[+]')})")]


def _magnitudes(number: Number, low: int, high: int) -> Dfa:
    """Plain decimals without a sign, between two scaled bounds."""
    if low > high:
        return Dfa([[]], [False])
    divisors = number.multiple_of | number.not_multiple_of
    scale = next((n for n in range(DIGITS) if all((d * 10**n).denominator == 1 for d in divisors)), None)
    if scale is None:
        raise SizeError("multipleOf has too many decimal places")
    modulus = math.lcm(*(int(divisor * 10**scale) for divisor in divisors))
    most_digits = _EXACT_DIGITS if divisors and not number.integer else 2 * DIGITS
    bounds = [(str(bound // _UNIT), f"{bound % _UNIT:0{DIGITS}}") for bound in (low, high)]

    def at_point(read: _Read) -> _Read | None:
        """Whole parts of different lengths compare by length."""
        to_low = _compare(read.whole, len(bounds[0][0])) or read.to_low
        to_high = _compare(read.whole, len(bounds[1][0])) or read.to_high
        if not read.whole or to_low < 0 or to_high > 0:
            return None
        return _Read(read.whole if divisors else 1, 0, to_low, to_high, read.remainder)

    def after(read: _Read, digit: str) -> _Read | None:
        whole, places, to_low, to_high, remainder, too_fine, zero = read
        part, index = (0, whole) if places < 0 else (1, places)
        if zero or index == len(bounds[1][part]) or whole + max(places, 0) == most_digits:
            return None
        to_low = 1 if index >= len(bounds[0][part]) else to_low or _compare(digit, bounds[0][part][index])
        to_high = to_high or _compare(digit, bounds[1][part][index])
        if places < scale:
            remainder = (remainder * 10 + int(digit)) % modulus
        elif divisors:
            too_fine |= digit != "0"
        if places < 0:
            return _Read(whole + 1, -1, to_low, to_high, remainder, zero=not whole and digit == "0")
        if to_low < 0 or to_high > 0 or (too_fine and number.multiple_of):
            return None
        return _Read(whole, places + 1, to_low, to_high, remainder, too_fine)

    def moves(read: _Read) -> list[Edge[_Read]]:
        spend(20 + 2 * len(divisors))
        point = None if number.integer or read.places >= 0 else at_point(read)
        targets = [(".", point), *((digit, after(read, digit)) for digit in "0123456789")]
        return [(ord(symbol), ord(symbol), target) for symbol, target in targets if target]

    def accepts(read: _Read) -> bool:
        end = at_point(read) if read.places < 0 else read
        if not end or read.places == 0 or (end.to_low == 0 and bounds[0][1][end.places :].strip("0")):
            return False
        value = end.remainder * 10 ** max(scale - end.places, 0)
        dividing = {d for d in divisors if not end.too_fine and value % int(d * 10**scale) == 0}
        return number.multiple_of <= dividing and dividing.isdisjoint(number.not_multiple_of)

    return explore(_Read(), moves, accepts)


def _compare(first: int | str, second: int | str) -> int:
    return (int(first) > int(second)) - (int(first) < int(second))
