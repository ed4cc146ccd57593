"""Argument validation, and the limits above which input is rejected."""

import difflib
import math
import numbers
import operator
from collections.abc import Iterable
from typing import Any

import numpy as np
from numpy.typing import NDArray

MAX_SIZE = 1_000_000
MAX_COMPETITORS = 1_000_000
MAX_HORIZON = 10**12
MAX_SEED = 2**128 - 1


def unwrap_scalar(value: object) -> object:
    """Return a NumPy scalar or 0-d array `value` as a Python scalar, and any other `value` unchanged."""
    return value.item() if isinstance(value, np.generic | np.ndarray) and value.ndim == 0 else value


def validate_int(name: str, value: object, low: int, high: int) -> int:
    """Return `value`, the argument `name`, as an int in `low`..`high`. 1e6 is accepted; booleans are not."""
    if type(value) is int and low <= value <= high:
        return value
    number = unwrap_scalar(value)
    if isinstance(number, float) and number.is_integer():
        number = int(number)
    if isinstance(number, bool) or not isinstance(number, numbers.Integral) or not low <= int(number) <= high:
        limits = f"from {low:,} to {high:,}" if high < 10**18 else f"of at least {low:,}, within 128 bits"
        raise ValueError(f"{name} must be an integer {limits}, not {value!r}")
    return int(number)


def validate_float(name: str, value: object, low: float, high: float, *, open_ends: bool = False) -> float:
    """Return `value`, the argument `name`, as a finite float in `low`..`high`, exclusive if `open_ends`."""
    if type(value) is float and (
        low < value < high or (value == low and not open_ends and value > -math.inf)
    ):
        return value
    number = unwrap_scalar(value)
    if isinstance(number, numbers.Real) and math.isfinite(number):
        real = float(number)
        if low < real < high or (not open_ends and real in (low, high)):
            return real
    limits = f"strictly between {low:g} and {high:g}" if open_ends else f"from {low:g} to {high:g}"
    raise ValueError(f"{name} must be a number {limits}, not {value!r}")


def validate_bool(name: str, value: object) -> bool:
    """Return `value`, the argument `name`, as a bool. Only Python and NumPy booleans are accepted."""
    if not isinstance(value, bool | np.bool_):
        raise ValueError(f"{name} must be True or False, not {value!r}")
    return bool(value)


def validate_action(action: Any, max_size: int) -> int:
    """Return `action`, a size minus 1, as an int in 0..`max_size` − 1."""
    try:
        index = operator.index(action)
    except TypeError:
        index = -1
    if 0 <= index < max_size and not isinstance(action, bool):
        return index
    return validate_int("action (the size minus 1)", action, 0, max_size - 1)


def validate_seed(seed: object) -> int | None:
    """Return `seed` as a non-negative int of at most 128 bits, or None if it is None."""
    return None if seed is None else validate_int("seed", seed, 0, MAX_SEED)


def convert_to_numbers(name: str, values: object, dtype_kinds: str = "biuf") -> NDArray[Any]:
    """Return `values`, the argument `name`, as an array of one of `dtype_kinds`. None entries become NaN."""
    try:
        array = np.asarray(values)
        array = array.astype(np.float64) if array.dtype == object else array
    except (TypeError, ValueError) as error:
        raise ValueError(f"{name} must be an array of numbers: {error}") from None
    if array.dtype.kind not in dtype_kinds:
        raise ValueError(f"{name} must be an array of numbers, not of {array.dtype}")
    return array


def require_rows(is_valid: NDArray[np.bool_], name: str, requirement: str, values: NDArray[Any]) -> None:
    """Raise "`name` must `requirement`" with the first row of `values` in which `is_valid` has a False."""
    if not is_valid.all():
        row = int(is_valid.reshape(len(is_valid), -1).all(axis=1).argmin())
        raise ValueError(f"{name} must {requirement}, but row {row:,} has {values[row].tolist()!r:.80}")


def make_unknown_name_error(kind: str, name: object, valid_names: Iterable[str]) -> ValueError:
    """Return the error for a `name` of this `kind` that is not in `valid_names`. It suggests the closest."""
    names = list(valid_names)
    closest = difflib.get_close_matches(str(name).lower(), names, n=1, cutoff=0.45)
    hint = f" Did you mean {closest[0]!r}?" if closest else ""
    return ValueError(f"unknown {kind} {name!r}.{hint} Choose from: {', '.join(names)}")
