"""The signs that campaigns run out of money: in the sizes, in the daily win rate, and in the daily spend."""

import numpy as np
from numpy.typing import NDArray
lazy from scipy import special

from coalition_gym.estimator.cycles import convert_to_hours
from coalition_gym.numerics.compiled import FloatArray
from coalition_gym.tables import AuctionLog

_MIN_RUN_ROWS = 20
_BINS_PER_DAY = 48
_MIN_HOURS = 47
"""In a shorter log a trend looks like a daily decline."""
_MAX_HOURS = 24 * 400
"""Only this many final hours are tested for a daily pattern, which bounds the memory."""
_MIN_RISE, _MIN_COLLAPSE, _MIN_Z_SCORE = 0.25, 3.0, 5.0
"""The rise in the log odds of a win that is a reset; the rise that needs no gradual decline before it."""
_FALSE_ALARM_RATE = 1e-3


def describe_exhaustion(log: AuctionLog) -> str | None:
    """Return a clause with the evidence that budgets are exhausted in the chronological `log`, or None."""
    if log.layout == "report" or not log.won.any():
        return None
    if count := _count_size_descents(log.size, min_count=1 if log.skipped else 2):
        return f"the size falls step by step until few campaigns or none are left ({count:,} times)"
    if (hours := convert_to_hours(log.time)) is None:
        return None
    start = int(np.searchsorted(hours, hours[-1] - _MAX_HOURS))
    log, hours = (log.take(slice(start, None)), hours[start:]) if start else (log, hours)
    if hours[-1] - hours[0] < _MIN_HOURS:
        return None
    if (hour := _find_daily_reset(log, hours)) is not None:
        time = f"{int(hour):02}:{int(hour % 1 * 60):02}"
        return f"at equal sizes the win rate falls during each day, and recovers at once at about {time}"
    if spender := _find_constant_spender(log, hours):
        return f"{spender} spends almost exactly the same amount every day"
    return None


def _count_size_descents(sizes: NDArray[np.integer], min_count: int) -> int:
    """Return how many improbably long runs of small `sizes` descend in several steps.

    The result is 0 unless they are at least `min_count`, and most of the long runs.
    """
    is_small = sizes <= np.searchsorted(np.bincount(sizes).cumsum(), 0.9 * len(sizes)) / 2
    if not 0 < (share := is_small.mean()) < 1:
        return 0
    runs = np.flatnonzero(np.diff(is_small, prepend=False, append=False)).reshape(-1, 2)
    min_length = max(np.log(_FALSE_ALARM_RATE / len(sizes)) / np.log(share), _MIN_RUN_ROWS)
    runs, count = runs[runs[:, 1] - runs[:, 0] >= min_length], 0
    for start, end in runs:
        # The run may outlast the reset by a few small sizes. Before those, the size can only fall.
        ceilings = np.maximum.accumulate(sizes[start : end - int(min_length / 4)][::-1])[5:]
        step_count = np.count_nonzero(steps := np.diff(ceilings))
        count += bool(ceilings[0] <= 0.75 * ceilings[-1] and step_count >= (2 if 1 in steps else 3))
    return count if count >= max(min_count, 0.6 * len(runs)) else 0


def _find_daily_reset(log: AuctionLog, hours: FloatArray) -> float | None:
    """Return the hour at which the win rate, given the size, rises far faster than it ever falls.

    A cycle rises as fast as it falls. Rivals that leave at a fixed hour lower the winning bids.
    """
    bins = (hours * (_BINS_PER_DAY / 24)).astype(np.int64)
    first_bin, weights = bins[0], None if log.count is None else log.count / log.count.max()
    won = np.flatnonzero(log.won)
    bins -= first_bin

    def compute_size_means(values: np.ndarray, sizes: np.ndarray, weights: FloatArray | None) -> FloatArray:
        totals = np.bincount(sizes, values if weights is None else weights * values)
        return (totals / (np.bincount(sizes, weights) + 1e-300))[sizes]

    def sum_windows(
        rows: np.ndarray | slice, values: np.ndarray | None, width: int, lag: int = 0
    ) -> FloatArray:
        """Return the sums of `values` over `width` bins before (row 0) and after (row 1) each time of day.

        The first window is taken `lag` bins later. Only pairs of windows that are both within the log count.
        """
        if weights is not None:
            values = weights[rows] if values is None else weights[rows] * values
        totals = np.append(0, np.bincount(bins[rows], values, bins[-1] + 1).cumsum())
        edges = np.arange(max(width - lag, 0), len(totals) - max(width, lag))
        sums = totals[edges + lag] - totals[edges + lag - width], totals[edges + width] - totals[edges]
        times_of_day = (edges + first_bin) % _BINS_PER_DAY
        return np.array([np.bincount(times_of_day, row, _BINS_PER_DAY) for row in sums])

    def test_windows(lag: int) -> tuple[FloatArray, ...]:
        """Return the z-scores of a higher win rate after each time of day, and the sums behind them."""
        auctions, wins = sum_windows(slice(None), None, 4, lag), sum_windows(won, None, 4, lag)
        expected, counts = sum_windows(slice(None), size_win_rates, 4, lag), auctions + 1e-9
        # A score test: the standard error of the log odds is large where a window has no wins.
        win_rates = (wins.sum(axis=0) + 0.5) / (counts.sum(axis=0) + 1)
        errors = np.sqrt(win_rates * (1 - win_rates) * np.sum(1 / counts, axis=0))
        return np.diff((wins - expected) / counts, axis=0)[0] / errors, auctions, wins, expected

    size_win_rates = compute_size_means(log.won, log.size, weights)
    z_scores, auctions, wins, expected = test_windows(0)
    wins, losses = wins + 0.5, auctions - wins + 0.5
    log_odds = np.log(wins / losses * (auctions - expected + 0.5) / (expected + 0.5))
    rises, errors = log_odds[1] - log_odds[0], np.sqrt(np.sum(1 / wins + 1 / losses, axis=0))
    index = int(np.argmax(z_scores))
    rise, max_fall = rises[index], np.max(-rises - errors)
    is_abrupt = rise > 1.5 * max_fall + 2 * errors[index] or rise > _MIN_COLLAPSE
    if not (is_abrupt and rise > _MIN_RISE and z_scores[index] > _MIN_Z_SCORE):
        return None
    if test_windows(_BINS_PER_DAY)[0][index] < _MIN_Z_SCORE / 2:  # The rise lasts, as at a weekend.
        return None

    log_bids = np.log(log.winning_bid[won] + 1e-3 * log.winning_bid.mean() + 1e-300)
    win_weights = None if weights is None else weights[won]
    residuals = log_bids - compute_size_means(log_bids, log.size[won], win_weights)
    counts = sum_windows(won, None, 2) + 1e-9
    bid_rises = np.diff(sum_windows(won, residuals, 2) / counts, axis=0)[0]
    trend = (bid_rises[index - 2] + bid_rises[(index + 2) % _BINS_PER_DAY]) / 2
    error = np.sqrt(np.average(residuals**2, weights=win_weights) * np.sum(2.5 / counts[:, index]))
    return None if bid_rises[index] - trend < -2 * error else index * 24 / _BINS_PER_DAY


def _find_constant_spender(log: AuctionLog, hours: FloatArray) -> str | None:
    """Return the campaign, or "the platform", whose daily spend varies far less than by chance."""
    if log.gain is None or log.count is not None:
        return None
    first_hour = int(hours[0]) + 1
    hour_count = int(hours[-1]) - first_hour
    start, end = np.searchsorted(hours, [first_hour, first_hour + hour_count])
    rows = start + np.flatnonzero(log.won[start:end])
    prices, hour_indices = np.fmax(log.winning_bid[rows] - log.gain[rows], 0), hours[rows].astype(np.int64)
    names, spenders = ["the platform"], np.zeros(len(rows), np.int64)
    if log.campaigns is not None:
        names, spenders = [*names, *log.campaigns.names], log.campaigns.winner[rows].astype(np.int64) + 1
    cells = spenders * hour_count + hour_indices - first_hour
    spend = np.bincount(cells, prices, len(names) * hour_count).reshape(len(names), hour_count)
    squares = np.bincount(spenders, prices**2, len(names))
    spend[0], squares[0] = spend.sum(axis=0), squares.sum()
    variances = (squares - spend.sum(axis=1) ** 2 / max(end - start, 1)) * 24 / hour_count
    is_tested = (variances > 1e-6 * squares / hour_count) & (
        np.count_nonzero(spend, axis=1) > hour_count / 12
    )
    thresholds = np.append(1, np.full(len(names) - 1, 1 / len(names))) * _FALSE_ALARM_RATE / 24
    cumulative_spend = np.pad(spend.cumsum(axis=1), ((0, 0), (1, 0)))
    for offset in range(24):  # The hour at which budgets are renewed is unknown.
        daily_spend = np.diff(cumulative_spend[:, offset::24])
        if (day_count := daily_spend.shape[1]) >= 3:
            p_values = special.chdtr(
                day_count - 1, day_count * daily_spend.var(axis=1) / (variances + 1e-300)
            )
            if (matches := is_tested & (p_values < thresholds)).any():
                return names[matches.argmax()]
    return None
