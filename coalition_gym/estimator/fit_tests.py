"""Goodness-of-fit tests of a reward model against the evidence, as z-scores."""

import math
from typing import NamedTuple

import numpy as np

from coalition_gym.estimator.evidence import Evidence, compute_dispersion
from coalition_gym.estimator.levels import Levels
from coalition_gym.numerics.compiled import FloatArray, IntArray, kernel
from coalition_gym.numerics.elementary import exp_negative

REJECTION_Z_SCORE = 4.0
"""The z-score that rejects a model. A true model reaches it about once in a thousand fits."""
_RELATIVE_TOLERANCE = 0.02
"""A relative error of this size is attributed to the fit's discretisation."""
_MAX_TESTED_WINS = 30_000


class FitTest(NamedTuple):
    """The result of one fit test.

    Attributes:
        kind: "win rate", "gain" (per auction), "dependence" (of prices on bids) or "unlike" (bidders).
        z_score: the discrepancy, in standard errors.
        observed: the tested statistic in the evidence.
        expected: the same under the model.
        sizes: the smallest and largest size of the auctions with the largest discrepancy.
    """

    kind: str
    z_score: float
    observed: float = math.nan
    expected: float = math.nan
    sizes: tuple[int, int] = (0, 0)

    def format_reason(self, model_name: str) -> str:
        """Return a clause that says how the evidence contradicts the model called `model_name`."""
        if self.kind == "unlike":
            return "the rivals do not bid as the campaigns do"
        if self.kind == "dependence":
            return "prices move with the winning bids, as when impressions differ in worth"
        first, last = self.sizes
        label = f"size {first:,}" if first == last else f"sizes {first:,} to {last:,}"
        return (
            f"the {self.kind} at {label} is {self.observed:.3g}, not the {self.expected:.3g} of {model_name}"
        )


def run_prediction_tests(
    evidence: Evidence, win_rates: FloatArray, rewards: FloatArray
) -> tuple[FitTest, FitTest]:
    """Return the worst test of the `win_rates`, and of the `rewards`, predicted for `evidence.actions`.

    The strata tested are all auctions, each band of sizes, and the auctions to which each group was sent.
    """
    sizes = evidence.sizes
    bands = np.floor(np.log(np.maximum(sizes, 1)) / math.log(1.5))
    strata = np.vstack([sizes > 0, bands == np.unique(bands)[:, None], (evidence.actions > 0).T])
    strata = strata[strata.any(axis=1)]
    # A model that was fitted to the sample is no more precise than the sample.
    auctions, sampled_auctions = strata @ evidence.auctions, strata @ evidence.sampled_auctions

    def select_worst(kind: str, observed: FloatArray, expected: FloatArray, z_scores: FloatArray) -> FitTest:
        errors = np.abs(observed - expected) + 1e-300
        z_scores = z_scores * np.maximum(1 - _RELATIVE_TOLERANCE * expected / errors, 0)
        index = int(z_scores.argmax())
        size_range = int(sizes[strata[index]].min()), int(sizes[strata[index]].max())
        return FitTest(
            kind, float(z_scores[index]), float(observed[index]), float(expected[index]), size_range
        )

    rates = strata @ evidence.wins / auctions
    expected_rates = np.clip(strata @ (evidence.auctions * win_rates) / auctions, 1e-9, 1 - 1e-9)
    win_divergence = compute_poisson_kl(rates, expected_rates) + compute_poisson_kl(
        1 - rates, 1 - expected_rates
    )

    priced_shares = np.where(
        evidence.wins > 0,
        evidence.priced_wins / np.maximum(evidence.wins, 1e-300),
        evidence.priced_wins.any(),
    )
    gains = strata @ evidence.gain_sums / auctions
    expected_gains = strata @ (evidence.auctions * priced_shares * rewards) / auctions
    # A stratum may have no large gain yet, so an exponential's and the overall dispersion are floors.
    dispersions = np.maximum(
        compute_dispersion(strata @ evidence.squared_gain_sums, gains * auctions),
        np.maximum(2 * expected_gains / expected_rates, max(evidence.gain_dispersion, 1e-300)),
    )
    gain_deviances = 2 * sampled_auctions * compute_poisson_kl(gains, expected_gains) / dispersions
    return (
        select_worst("win rate", rates, expected_rates, np.sqrt(2 * sampled_auctions * win_divergence)),
        select_worst("gain", gains, expected_gains, np.sqrt(gain_deviances)),
    )


def compute_poisson_kl(observed: FloatArray, expected: FloatArray | float) -> FloatArray:
    """Return the KL divergence between Poisson laws with the means `observed` and `expected`."""
    return np.maximum(observed * np.log((observed + 1e-150) / (expected + 1e-150)) - observed + expected, 0)


def run_dependence_test(
    evidence: Evidence, levels: Levels, hazards: FloatArray, total_hazards: FloatArray
) -> FitTest:
    """Return the score test of whether a price's hazard depends on the winning bid.

    With independent bidders it does not; impressions of unequal quality raise it just under a high bid.
    `hazards` are levels by groups, and `total_hazards` levels by actions. The result's `observed` is the
    hazard ratio between the highest and the lowest bids.
    """
    indices, level_count = np.flatnonzero(levels.prices >= 0)[-_MAX_TESTED_WINS:], len(hazards)
    bid_levels = levels.bids[indices]
    bid_counts = np.bincount(bid_levels, minlength=level_count)
    ranks = (np.cumsum(bid_counts) - bid_counts / 2) / max(len(indices), 1)
    bidders = (evidence.sample[0] * hazards.shape[1] + evidence.sample[1])[indices].astype(np.int64)
    cells = (bidders * level_count + bid_levels) * level_count + levels.prices[indices]
    sums = np.zeros((level_count, 5))
    _score_prices.call(np.sort(cells), hazards, total_hazards, ranks, sums)
    residuals, weights, ranked_residuals, ranked_weights, squares = sums.T
    means = ranked_weights / (weights + 1e-300)
    score = np.sum(ranked_residuals - means * residuals)
    variance = np.sum(squares - means * ranked_weights) + 1
    z_score = max(abs(score) - 2.5 * _RELATIVE_TOLERANCE * variance, 0) / math.sqrt(variance)
    return FitTest("dependence", float(z_score), math.exp(min(score / variance, 50)), 1.0)


@kernel("void(i8[::1], f8[:, ::1], f8[:, ::1], f8[::1], f8[:, ::1])")
def _score_prices(
    cells: IntArray, hazards: FloatArray, total_hazards: FloatArray, ranks: FloatArray, sums: FloatArray
) -> None:
    """Add to `sums` the terms of the score and its variance, at the levels from each price up to its bid.

    `cells` are the sorted flat indices (action, winner, bid level, price level) of the wins.
    """
    (level_count, group_count), count = hazards.shape, 0
    for index in range(len(cells)):
        count += 1
        if index + 1 < len(cells) and cells[index + 1] == cells[index]:
            continue
        bidder, levels = divmod(cells[index], level_count**2)
        (action, winner), (bid, price) = divmod(bidder, group_count), divmod(levels, level_count)
        rank, repeats, count = ranks[bid], count, 0
        for level in range(price, bid):
            hazard = max(total_hazards[level, action] - hazards[level, winner + 1], 0.0)
            probability = 1.0 - exp_negative(hazard)
            residual = repeats * ((level == price) - probability)
            weight = repeats * probability * (1.0 - probability)
            sums[level, 0] += residual
            sums[level, 1] += weight
            sums[level, 2] += rank * residual
            sums[level, 3] += rank * weight
            sums[level, 4] += rank * rank * weight
