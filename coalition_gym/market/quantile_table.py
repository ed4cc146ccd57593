"""A quantile function as a flat table that kernels read in constant time.

The table maps depth, −ln F(x), to the value x, linearly between knots. The maximum of M values has a depth of
about 1/M, so the table is indexed by the leading bits of the depth: its precision is the same for every M.

The table has three sections. The first holds the (value, slope) at the start of each cell, with a value of −1
if the cell contains another knot. The second holds the index of the knot that applies at the start of each
cell. The third holds the knots as (depth, value, slope). Nearly every look-up reads only the first section,
and thus one cache line. In the kernels, `start` is the offset of a table in `tables`.
"""

import math

import numpy as np

from coalition_gym.numerics.compiled import FloatArray, inline_kernel, prefetch
from coalition_gym.numerics.elementary import bits_to_float, float_to_bits

_SHIFT = 52 - 8  # 256 cells per octave.
_FIRST_CELL = (1023 - 44) << (52 - _SHIFT)
_LAST_CELL = (1023 + 10) << (52 - _SHIFT)

CELL_EDGES = (np.arange(_FIRST_CELL, _LAST_CELL + 1) << _SHIFT).view(np.float64)
MIN_DEPTH, MAX_DEPTH = float(CELL_EDGES[0]), float(np.nextafter(CELL_EDGES[-1], 0))
KNOT_INDEX_OFFSET = 2 * len(CELL_EDGES)
_KNOTS_OFFSET = KNOT_INDEX_OFFSET + len(CELL_EDGES)


def build_table(depths: FloatArray, values: FloatArray, slopes: FloatArray) -> FloatArray:
    """Return the table of knots (`depths`, `values`, `slopes`). Depths increase from MIN_DEPTH or less."""
    first = np.searchsorted(depths, CELL_EDGES, side="right") - 1
    last = np.append(np.searchsorted(depths, CELL_EDGES[1:], side="left") - 1, first[-1])
    is_linear = (first == last) & ((depths[first] == CELL_EDGES) | (slopes[first] == 0))
    lines = np.column_stack([np.where(is_linear, values[first], -1.0), slopes[first]]).ravel()
    return np.concatenate([lines, first, np.column_stack([depths, values, slopes]).ravel()])


def get_knots(table: FloatArray) -> FloatArray:
    """Return a view of the knots of `table`, as rows of (depth, value, slope)."""
    return table[_KNOTS_OFFSET:].reshape(-1, 3)


@inline_kernel
def _get_knot_range(tables: FloatArray, start: int, depth: float) -> tuple[int, int, int]:
    """Return the first and last knot that can apply at `depth`, and an estimate interpolated in its cell."""
    cell = np.uint64(start + KNOT_INDEX_OFFSET + (float_to_bits(depth) >> _SHIFT) - _FIRST_CELL)
    low, high = int(tables[cell]), int(tables[cell + np.uint64(1)])
    return low, high, low + (((float_to_bits(depth) >> (_SHIFT - 24)) & 0xFFFFFF) * (high - low) >> 24)


@inline_kernel
def _get_knot_field(tables: FloatArray, start: int, knot: int, field: int) -> float:
    return tables[np.uint64(start + _KNOTS_OFFSET + 3 * knot + field)]


@inline_kernel
def prefetch_value(tables: FloatArray, start: int, depth: float) -> None:
    """Prefetch the knots that `search_value` reads for `depth`."""
    estimate = _get_knot_range(tables, start, min(max(depth, MIN_DEPTH), MAX_DEPTH))[2]
    prefetch(tables, start + _KNOTS_OFFSET + 3 * estimate - 3)
    prefetch(tables, start + _KNOTS_OFFSET + 3 * estimate + 4)


@inline_kernel
def _find_knot(tables: FloatArray, start: int, depth: float) -> int:
    low, high, estimate = _get_knot_range(tables, start, depth)
    # The estimate is rarely off by more than 1, and these three comparisons are branchless.
    before, after = max(estimate - 1, low), min(estimate + 1, high)
    knot = before + (_get_knot_field(tables, start, min(before + 1, after), 0) <= depth) * (before < after)
    knot += (_get_knot_field(tables, start, after, 0) <= depth) * (knot < after)
    if (_get_knot_field(tables, start, knot, 0) <= depth) & (
        (knot == high) | (_get_knot_field(tables, start, min(knot + 1, high), 0) > depth)
    ):
        return knot
    while low < high:
        middle = (low + high + 1) >> 1
        if _get_knot_field(tables, start, middle, 0) <= depth:
            low = middle
        else:
            high = middle - 1
    return low


@inline_kernel
def locate_cell(start: int, depth: float) -> tuple[np.uint64, float]:
    """Return the index in `tables` of the (value, slope) for `depth`, and its distance into the cell."""
    bits = min(max(float_to_bits(depth), _FIRST_CELL << _SHIFT), (_LAST_CELL << _SHIFT) - 1)  # It vectorises.
    cell = bits >> _SHIFT
    return np.uint64(start + 2 * (cell - _FIRST_CELL)), bits_to_float(bits) - bits_to_float(cell << _SHIFT)


@inline_kernel
def extend_line(value: float, slope: float, distance: float) -> float:
    """Return the value at `distance` along the line with this `value` and `slope`, at least 0."""
    return max(value + slope * distance, 0.0)


@inline_kernel
def search_value(tables: FloatArray, start: int, depth: float) -> float:
    """Return the value at `depth` from the knots. It serves the cells whose stored value is −1."""
    depth = min(max(depth, MIN_DEPTH), MAX_DEPTH)
    knot = _find_knot(tables, start, depth)
    distance = depth - _get_knot_field(tables, start, knot, 0)
    return extend_line(
        _get_knot_field(tables, start, knot, 1), _get_knot_field(tables, start, knot, 2), distance
    )


@inline_kernel
def look_up_value(tables: FloatArray, start: int, depth: float) -> float:
    """Return the value at `depth` in the table at `start`."""
    index, distance = locate_cell(start, depth)
    if tables[index] >= 0.0:
        return extend_line(tables[index], tables[index + np.uint64(1)], distance)
    return search_value(tables, start, depth)


@inline_kernel
def compute_atom_quantile(tables: FloatArray, start: int, depth: float) -> float:
    """Return (u − F(x−)) / P(x) for the value x at `depth` = −ln u. Uniform for each x, it breaks ties."""
    depth = min(max(depth, MIN_DEPTH), MAX_DEPTH)
    knot = _find_knot(tables, start, depth)
    top_depth = _get_knot_field(tables, start, knot, 0)
    is_lowest = knot == tables[start + _KNOTS_OFFSET - 1]
    bottom_depth = np.inf if is_lowest else _get_knot_field(tables, start, knot + 1, 0)
    return 1.0 - math.expm1(top_depth - depth) / math.expm1(top_depth - bottom_depth)
