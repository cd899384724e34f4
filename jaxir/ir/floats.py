"""The two ways in which the IR reads a number as an f32."""

import math
from array import array
from decimal import Decimal


def f32(number: float) -> float:
    """An attribute: the binary64 value, rounded to the nearest f32 (section 3.5)."""
    return array("f", [number])[0]


def f32_of_decimal(text: str) -> float:
    """A literal in an expression: the decimal, rounded once, as `strtof` does (section 5.19)."""
    double = float(text)
    if 0 < double < math.inf and (side := Decimal(text).compare(Decimal.from_float(double))):
        # An inexact double may land on the midpoint of two f32s. Its odd neighbour never does.
        is_even = double / math.ulp(double) % 2 == 0
        double = math.nextafter(double, int(side) * math.inf) if is_even else double
    return f32(double)
