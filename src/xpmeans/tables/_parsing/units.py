"""Conversion between the units in one column: magnitude suffixes, physical units and statistical flags."""

import re
from collections import Counter
from collections.abc import Collection
from typing import NamedTuple

CURRENCY_PATTERN = r"[A-Z]{0,2}[$¢-¥\u20a0-\u20c0]|USD|EUR|GBP|CHF|CNY|RMB|JPY|INR|CAD|AUD|Rs\.?|kr\.?"
MAGNITUDES = {
    symbol: factor
    for factor, symbols in [
        (1e3, "k thousand 千 천"),
        (1e4, "万 萬 만"),
        (1e5, "lakh"),
        (1e6, "m mm mn mln mio million 百万"),
        (1e7, "cr crore 千万"),
        (1e8, "亿 億 억"),
        (1e9, "b bn bln mrd billion"),
        (1e12, "t tn trillion 万亿 兆 조"),
    ]
    for symbol in symbols.split()
}
# Without a currency or a second magnitude in the column, these may be physical units or flags.
AMBIGUOUS_MAGNITUDES = "m", "mm", "mM", "t", "b"
# The lookahead keeps the M of a currency such as MX$ from matching as a magnitude.
MAGNITUDE_REGEX = re.compile(
    rf"({CURRENCY_PATTERN})??(?:((?i:{'|'.join(MAGNITUDES)}))(?![A-Z]\W))?({CURRENCY_PATTERN}|美?元|[円원人])?"
)
# The size of each unit, by quantity. A lowercase key matches any letter case.
PHYSICAL_UNITS: dict[str, dict[str, float]] = {
    "mass": {"mg": 1e-3, "g": 1, "gr": 1, "gram": 1, "kg": 1e3, "t": 1e6, "oz": 28.349523125, "lb": 453.59237},
    "length": {"mm": 1, "cm": 10, "m": 1e3, "km": 1e6, "in": 25.4, "ft": 304.8, "mi": 1_609_344, "mile": 1_609_344},
    "volume": {"ml": 1, "cl": 10, "dl": 100, "l": 1e3},
    "time": {"ms": 1e-3, "s": 1, "sec": 1, "second": 1, "min": 60, "minute": 60, "h": 3600, "hr": 3600, "hour": 3600}
    | {"d": 86_400, "day": 86_400, "week": 604_800, "month": 2_629_800, "yr": 31_557_600, "year": 31_557_600},
    "data": {"b": 1, "byte": 1, "kb": 1e3, "mb": 1e6, "gb": 1e9, "tb": 1e12}
    | {"kib": 2**10, "mib": 2**20, "gib": 2**30, "tib": 2**40},
    "frequency": {"hz": 1, "khz": 1e3, "mhz": 1e6, "ghz": 1e9},
    "power": {"w": 1, "kw": 1e3},
    "energy": {"mWh": 1e-3, "wh": 1, "kwh": 1e3, "mwh": 1e6, "gwh": 1e9},
    "ratio": {"‰": 1, "%": 10},
}
# Text in brackets, an angle or a temperature, and common units of sensors that are never converted.
OTHER_UNIT_REGEX = re.compile(r"[\[(].*[\])]|(?:°|deg) ?[CF]?|[khM]?Pa|m?bar|psi|[mk]?[VA]|K|rpm|ppm|[µμu]g|m[23²³]")
TIME_UNIT_FLAGS = "s", "d"  # statistical flags that are also seconds and days
# In uppercase, these are magnitudes, not meters and tonnes.
CASE_SENSITIVE_UNITS = "M", "T"


class UnitConversion(NamedTuple):
    """A column's unit, and the factor that converts each written unit to it."""

    unit: str
    factors: dict[str, float]  # without the units that cannot be converted


def is_unit_name(text: str) -> bool:
    """Return whether `text` is a unit of measurement, such as "kg", "l/min" or "[mol]"."""
    numerator = text.partition("/")[0]
    is_convertible = any(_get_size(numerator, sizes) for sizes in PHYSICAL_UNITS.values())
    return is_convertible or any(map(OTHER_UNIT_REGEX.fullmatch, (text, numerator)))


def get_unit_family(unit: str) -> str:
    """Return a name that units share if they can be converted to each other, such as "mass" for "g" and "kg"."""
    base_unit, symbol = split_magnitude(unit)
    if symbol:
        return base_unit or ("length" if symbol in ("m", "mm") else "magnitude")
    return next((quantity for quantity, sizes in PHYSICAL_UNITS.items() if _get_size(unit, sizes)), unit)


def split_magnitude(unit: str) -> tuple[str, str]:
    """Split a unit such as "$M" into its currency and its magnitude suffix. Return (unit, "") for any other unit."""
    match = MAGNITUDE_REGEX.fullmatch(unit)
    return ((match[1] or "") + (match[3] or ""), match[2]) if match and match[2] else (unit, "")


def resolve_units(unit_counts: Counter[str], flags: Collection[str], target_unit: str | None) -> UnitConversion:
    """Return the conversion that covers the most cells.

    unit_counts : the number of cells with each written unit; "" is a number without one.
    flags : the written units that may be statistical flags.
    target_unit : the unit to convert to, if every cell can be. Otherwise the cells determine the unit.
    """
    if not any(unit_counts):
        return UnitConversion("", {"": 1.0})
    units = [unit for unit, _ in unit_counts.most_common()]
    if target_unit is not None:
        for _, sizes in _list_unit_systems(list(dict.fromkeys([target_unit, *units])), flags):
            if sizes.keys() >= {target_unit, *units}:
                return UnitConversion(target_unit, {unit: sizes[unit] / sizes[target_unit] for unit in units})
    if all(unit in flags and unit not in TIME_UNIT_FLAGS for unit in units):
        return UnitConversion("", dict.fromkeys(units, 1))
    if len(units) == 1:
        return UnitConversion(units[0], {units[0]: 1.0})
    return max(_list_unit_systems(units, flags), key=lambda system: sum(unit_counts[unit] for unit in system.factors))


def _list_unit_systems(units: list[str], flags: Collection[str]) -> list[UnitConversion]:
    """Return the possible interpretations of `units`, most plausible first. `units[0]` is the dominant unit."""
    dominant_unit = units[0]
    # Among percentages, 0.5 without a unit could mean 50% or 0.5%.
    is_multiplier = dominant_unit in ("%", "‰") or dominant_unit.lower() in MAGNITUDES
    systems = [
        UnitConversion(dominant_unit, dict.fromkeys([dominant_unit] if is_multiplier else [dominant_unit, ""], 1))
    ]
    for sizes in PHYSICAL_UNITS.values():
        if present_sizes := {unit: size for unit in units if (size := _get_size(unit, sizes))}:
            column_unit, reference_size = next(iter(present_sizes.items()))
            factors = {unit: size / reference_size for unit, size in present_sizes.items()}
            systems.append(UnitConversion(column_unit, factors))
    systems.append(_build_magnitude_system(units))
    # Beside numbers without a suffix, "5 s" and "3 d" are flagged values. Without any, they are durations.
    systems.insert(0 if "" in units else len(systems), UnitConversion("", dict.fromkeys(["", *flags], 1)))
    return systems


def _build_magnitude_system(units: list[str]) -> UnitConversion:
    """Return the conversion that multiplies out magnitude suffixes, in the first currency of `units` or in none."""
    parts = {unit: split_magnitude(unit) for unit in units if MAGNITUDE_REGEX.fullmatch(unit)}
    currency = next((base_unit for base_unit, _ in parts.values() if base_unit), "")
    is_confirmed = currency or len({MAGNITUDES[symbol.lower()] for _, symbol in parts.values() if symbol}) > 1
    factors = {
        unit: MAGNITUDES.get(symbol.lower(), 1)
        for unit, (base_unit, symbol) in parts.items()
        if base_unit in ("", currency) and (is_confirmed or symbol not in AMBIGUOUS_MAGNITUDES)
    }
    return UnitConversion(currency, factors)


def _get_size(unit: str, sizes: dict[str, float]) -> float | None:
    """Return the entry of `sizes` for `unit` or its singular, or None if there is none."""
    key = unit if unit in CASE_SENSITIVE_UNITS else unit.lower()
    return sizes.get(unit) or sizes.get(key) or (sizes.get(key.removesuffix("s")) if len(key) > 2 else None)
