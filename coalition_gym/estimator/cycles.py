"""Daily and weekly cycles: the calendar position of a log's times, and regressors that absorb a cycle."""

from typing import NamedTuple

import numpy as np

from coalition_gym.numerics.compiled import FloatArray, IntArray

WEEK_HOURS = 168
_FIRST_MONDAY_HOURS = 4 * 24
"""The start of the first Monday after the Unix epoch."""
_HARMONICS = ((24, 0.5), (12, 0.25), (8, 0.08), (WEEK_HOURS, 0.1))
"""Periods in hours, with the prior standard deviations of their amplitudes."""
_WEEKEND_DEVIATION, _SHIFTED_WEEKEND_DEVIATION, _HOUR_DEVIATION, _WEEKDAY_DEVIATION = 0.5, 0.1, 0.04, 0.03
_WEEKEND_WAVE_RATIO, _SIZE_WAVE_RATIO = 0.4, 0.3
"""The prior of a wave's change at the weekend, and per unit of ln size, relative to its amplitude."""
_MIN_DAY_DEVIATION_RATIO = 0.4
_DAY_DEVIATION_FACTORS = np.geomspace(1 / 8, 8, 9)
"""Equally probable ratios of the standard deviation of days' effects to its noisy estimate."""


def convert_to_hours(times: np.ndarray | None) -> FloatArray | None:
    """Return the ascending `times` in hours since the start of a Monday, or None if their unit is unknown.

    Numbers are Unix times, a spreadsheet's serial dates, or else seconds from a Monday if they span a day
    and do not number the rows.

    >>> convert_to_hours(np.array(["2026-11-02T06:00", "2026-11-07"], "M8[s]")) % WEEK_HOURS
    array([  6., 120.])
    """
    if times is None:
        return None
    if times.dtype.kind == "M":
        return times.astype("M8[us]", copy=False).view(np.int64) / 3.6e9 - _FIRST_MONDAY_HOURS
    for units_per_second in (1, 1e3, 1e6, 1e9):
        if 1e9 <= times[0] / units_per_second < 5e9:
            return times / (3600 * units_per_second) - _FIRST_MONDAY_HOURS
    is_counter = np.mean(np.diff(times[:1000]) == 1) > 0.9
    if 40_000 <= times[0] < 55_000 and times[-1] - times[0] < 400 and not is_counter:
        return (times - 2) * 24  # Serial date 2 is a Monday; the range is from 2009 to 2050.
    return times / 3600 if 86_400 <= times[-1] - times[0] < 1e8 and not is_counter else None


class BlockCalendar(NamedTuple):
    """Regressors for blocks of consecutive rows.

    Attributes:
        cycles: each block's mean of features of the week. Their coefficients have a standard normal prior,
            in standard deviations of one auction.
        days: the share of each block's rows in each day; no columns unless there are 7 to 128 days.
        other_day_deviation: the standard deviation of the days' effects on another outcome, if known.
    """

    cycles: FloatArray
    days: FloatArray
    other_day_deviation: float = 0.0

    @property
    def regressors(self) -> FloatArray:
        """The columns of `cycles`, and then of `days`."""
        return np.hstack([self.cycles, self.days])

    def estimate_day_deviation(self, scores: FloatArray, precisions: FloatArray) -> float:
        """Return the standard deviation of days' effects, from their median difference, which ignores steps.

        `scores` and `precisions` are each block's sums of precision-weighted residuals and of precisions.
        """
        scores, precisions = scores @ self.days, precisions @ self.days
        scores, precisions = scores[precisions > 0], precisions[precisions > 0]
        if len(scores) < 2:
            return 0.0
        variance = np.median(np.diff(scores / precisions) ** 2) / 0.45 - 4 / np.median(precisions)
        # Days that differ in one outcome differ in all, even where the actions' effects absorb that.
        return max(np.sqrt(max(variance, 0)), _MIN_DAY_DEVIATION_RATIO * self.other_day_deviation)

    def fit_effects(
        self, scores: FloatArray, couplings: FloatArray, deviation: float
    ) -> tuple[FloatArray, FloatArray, FloatArray]:
        """Fit the cycles and a random effect of each day, for each candidate variance of those effects.

        Args:
            scores: each block's precision-weighted sum of residuals.
            couplings: the precision matrix of the blocks' residuals, times `regressors`.
            deviation: the result of `estimate_day_deviation`.

        Returns:
            For each candidate: the remaining scores, the information that a step after each block loses,
            and the log marginal likelihood up to a constant.
        """
        regressors, results = self.regressors, []
        information, totals = regressors.T @ couplings, scores @ regressors
        for factor in _DAY_DEVIATION_FACTORS if deviation else (0,):
            scales = np.repeat([1, factor * deviation], [self.cycles.shape[1], self.days.shape[1]])
            cholesky = np.linalg.cholesky(scales[:, None] * information * scales + np.eye(len(scales)))
            whitening = np.linalg.inv(cholesky) * scales
            loadings, effects = couplings @ whitening.T, whitening @ totals
            log_likelihood = effects @ effects / 2 - np.log(cholesky.diagonal()).sum()
            losses = np.sum(loadings.cumsum(axis=0) ** 2, axis=1)
            results.append((scores - loadings @ effects, losses, log_likelihood))
        remainders, losses, log_likelihoods = map(np.array, zip(*results, strict=True))
        return remainders, losses, log_likelihoods


def summarise_calendar(
    hours: FloatArray | None, sizes: np.ndarray, blocks: IntArray, block_count: int
) -> BlockCalendar:
    """Return the regressors of `block_count` blocks. The other arguments have an entry for each row."""
    no_columns = np.empty((block_count, 0))
    if hours is None:
        return BlockCalendar(no_columns, no_columns)

    def compute_shares(codes: FloatArray, count: int) -> FloatArray:
        table = np.bincount(blocks * count + codes.astype(np.int64), minlength=block_count * count).reshape(
            -1, count
        )
        return table / np.maximum(table.sum(axis=1, keepdims=True), 1)

    week, features = np.arange(WEEK_HOURS), list[np.ndarray]()
    for period, deviation in _HARMONICS:
        waves = [deviation * wave(2 * np.pi * (week + 0.5) / period) for wave in (np.sin, np.cos)]
        features += [*waves, *(_WEEKEND_WAVE_RATIO * wave * (week >= 120) for wave in waves)]
    for shift in range(-11, 12):  # The log's time zone may not be that of its traffic.
        deviation = _SHIFTED_WEEKEND_DEVIATION if shift else _WEEKEND_DEVIATION
        features.append(deviation * ((week + shift) % WEEK_HOURS >= 120))
    features += [
        *(_HOUR_DEVIATION * np.eye(24)[:, week % 24]),
        *(_WEEKDAY_DEVIATION * np.eye(7)[:, week // 24]),
    ]
    hours = hours if (hours % 24).any() else hours + 12  # A date stands for its noon.
    days = hours // 24 - hours[0] // 24
    cycles = compute_shares(hours // 1 % WEEK_HOURS, WEEK_HOURS) @ np.transpose(features)
    # An outcome's response to a cycle depends on the size, which may differ between the blocks.
    log_sizes = np.log(sizes) - np.log(sizes).mean()
    means = np.bincount(blocks, log_sizes, block_count) / np.bincount(blocks, minlength=block_count).clip(1)
    interactions = [_SIZE_WAVE_RATIO * term[:, None] * cycles[:, :8] for term in (means, means**2 / 2)]
    return BlockCalendar(
        np.hstack([cycles, *interactions]),
        compute_shares(days, int(days[-1]) + 1) if 6 <= days[-1] < 128 else no_columns,
    )
