"""A bounded summary of wins: the sufficient statistics of the pooled likelihood.

Every win is one or two *events*, each at a level (a value). A row of the summary counts the events of one
kind, at one level, at nearly equal sizes. Rows are sorted by level.
"""

import numpy as np

from coalition_gym.numerics.compiled import FloatArray, IntArray, kernel
from coalition_gym.numerics.elementary import float_to_bits, log
from coalition_gym.numerics.layout import Layout
from coalition_gym.numerics.rounding import PRICE_ROUNDING

EVENT_ROW = Layout("level tolerance kind count size_sum")
BID, PRICE, TIE, UNPRICED_BID = range(4)
"""A bid above its price; a price below its bid; a bid equal to its price; a bid of unknown price."""

_LEVEL = EVENT_ROW.fields["level"].offset
MAX_LEVELS = 1024
_CLASS_SHIFT = 52 - 4  # Sixteen classes of size to an octave, so sizes up to 32 stay distinct.
_FIRST_CLASS, _CLASSES = 1023 << 4, 21 << 4
_NO_SLOTS = np.full(4 * _CLASSES, -1)


def make_empty_summary() -> FloatArray:
    """Return the summary of no wins."""
    return np.empty((0, 5))


def add_wins(summary: FloatArray, sizes: FloatArray, bids: FloatArray, gains: FloatArray) -> FloatArray:
    """Return `summary` with further wins at `sizes`, with `bids` and `gains` (NaN where unknown)."""
    rows = np.empty((len(summary) + 2 * len(bids), 5))
    rows[: len(summary)] = summary
    count = _append_wins.call(sizes, bids, gains, rows, len(summary))
    summary, level_starts = _merge_rows(rows[:count], rows[:count, _LEVEL].argsort())
    if len(level_starts) <= MAX_LEVELS:
        return summary
    weights = np.empty(len(level_starts))
    _sum_level_weights.call(summary, level_starts, weights)
    _average_levels.call(summary, level_starts, find_quantile_groups(weights, 256))
    return _merge_rows(summary, np.arange(len(summary)))[0]


def _merge_rows(rows: FloatArray, order: IntArray) -> tuple[FloatArray, IntArray]:
    """Return the summary of `rows`, which `order` sorts by level, and the index where each level starts."""
    merged, level_starts = np.empty(rows.shape), np.empty(len(rows), np.int64)
    count, level_count = _merge_sorted_rows.call(rows, order, _NO_SLOTS.copy(), merged, level_starts)
    return merged[:count], level_starts[:level_count]


def find_quantile_groups(weights: FloatArray, groups: int) -> IntArray:
    """Return the start indices of consecutive groups that each hold about 1 / `groups` of the `weights`.

    Groups are smaller in the tails, which determine the rewards of other sizes.
    """
    indices, starts = np.empty(len(weights)), np.empty(len(weights), np.int64)
    return starts[: _find_group_starts.call(weights, weights.sum(), groups, indices, starts)]


@kernel("i8(f8[::1], f8, f8, f8[::1], i8[::1])")
def _find_group_starts(
    weights: FloatArray, total: float, groups: float, indices: FloatArray, starts: IntArray
) -> int:
    """Write each weight's group to `indices`, and each group's start to `starts`. Return the group count."""
    cumulative, count = 0.0, 1
    for index in range(len(weights)):
        cumulative += weights[index]
        indices[index] = cumulative - weights[index] / 2
    for index in range(len(weights)):  # A separate loop vectorises.
        share = indices[index] / total
        indices[index] = np.floor(groups * share + groups / 32 * log(share / (1 - share)))
    starts[0] = 0
    for index in range(1, len(weights)):
        starts[count] = index
        count += indices[index] != indices[index - 1]
    return count


@kernel("void(f8[:, ::1], i8[::1], f8[::1])")
def _sum_level_weights(summary: FloatArray, level_starts: IntArray, weights: FloatArray) -> None:
    stop = len(summary)
    for level in range(len(level_starts) - 1, -1, -1):
        weights[level] = 0.0
        for index in range(level_starts[level], stop):
            weights[level] += EVENT_ROW(summary[index]).count
        stop = level_starts[level]


@kernel("void(f8[:, ::1], i8[::1], i8[::1])")
def _average_levels(summary: FloatArray, level_starts: IntArray, group_starts: IntArray) -> None:
    """Move each group of several levels to its mean, in place. A heavy atom is a group of its own."""
    stop, next_level = len(summary), len(level_starts)
    for first_level in group_starts[::-1]:
        start, total, count = level_starts[first_level], 0.0, 0.0
        if next_level - first_level > 1:
            for index in range(start, stop):
                row = EVENT_ROW(summary[index])
                total, count = total + row.level * row.count, count + row.count
            for index in range(start, stop):
                row = EVENT_ROW(summary[index])
                row.level, row.tolerance = total / count, -1.0
        stop, next_level = start, first_level


@kernel("i8(f8[::1], f8[::1], f8[::1], f8[:, ::1], i8)")
def _append_wins(sizes: FloatArray, bids: FloatArray, gains: FloatArray, rows: FloatArray, count: int) -> int:
    for win in range(len(bids)):
        bid, gain, tolerance = bids[win], gains[win], PRICE_ROUNDING * bids[win]
        kind = BID if gain > tolerance else TIE if gain <= tolerance else UNPRICED_BID
        for is_price in range(2 if kind == BID else 1):
            row = EVENT_ROW(rows[count])
            row.level = max(bid - gain, 0.0) if is_price else bid
            row.tolerance, row.kind = tolerance * is_price, PRICE if is_price else kind
            row.count, row.size_sum = 1.0, sizes[win]
            count += 1
    return count


@kernel("UniTuple(i8, 2)(f8[:, ::1], i8[::1], i8[::1], f8[:, ::1], i8[::1])")
def _merge_sorted_rows(
    rows: FloatArray, order: IntArray, slots: IntArray, merged: FloatArray, level_starts: IntArray
) -> tuple[int, int]:
    """Merge levels that differ only by rounding, and sum equivalent rows. Return the row and level counts.

    A negative tolerance marks a level of such low weight that all its rows share one mean size.
    """
    count = levels = position = 0
    while position < len(order):
        first_row, row = count, EVENT_ROW(rows[order[position]])
        level, tolerance = row.level, max(row.tolerance, 0.0)
        upper_limit = level + tolerance
        while position < len(order):
            row = EVENT_ROW(rows[order[position]])
            row_tolerance = max(row.tolerance, 0.0)
            if row.level - row_tolerance > upper_limit and count > first_row:
                break
            if row_tolerance < tolerance:
                level, tolerance = row.level, row_tolerance
            size_class = (float_to_bits(row.size_sum / row.count) >> _CLASS_SHIFT) - _FIRST_CLASS
            slot = int(row.kind) + (0 if row.tolerance < 0 else 4 * size_class)
            if slots[slot] < first_row:
                slots[slot], total = count, EVENT_ROW(merged[count])
                total.kind, total.count, total.size_sum = row.kind, 0.0, 0.0
                count += 1
            total = EVENT_ROW(merged[slots[slot]])
            total.count += row.count
            total.size_sum += row.size_sum
            position += 1
        for index in range(first_row, count):
            total = EVENT_ROW(merged[index])
            total.level, total.tolerance = level, tolerance
        level_starts[levels] = first_row
        levels += 1
    return count, levels
