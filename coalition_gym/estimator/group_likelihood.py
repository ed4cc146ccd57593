"""The likelihood of wins and losses when each group of bidders has its own hazard at each level.

Group 0 is the outside's best bid, counted once in every action. Within a level the groups' hazards are taken
to be proportional. With x the winner's hazard, T the total and q(T) = (1 − e^−T) / T, a level's factor is

    x q(x) for a bid above its price;         (T − x) q(T − x) for that price;
    x q(T) for a bid of unknown price;        x (q(T) − e^(x−T) q(x)) for a bid in its price's level,

times exp(−hazard) of all bidders censored below a higher level. A loss is a bid of unknown price by
group 0, at any level.
"""

import math
from typing import NamedTuple

import numpy as np

from coalition_gym.estimator.evidence import Evidence
from coalition_gym.estimator.group_design import Design
from coalition_gym.estimator.levels import Levels
from coalition_gym.numerics.compiled import FloatArray, IntArray, inline_kernel, kernel

_BID, _PRICE, _TIE, _UNPRICED = range(4)
_MAX_ACTION_BINS = 16
_MAX_LOOPED_GROUPS = 24
"""With more groups, matrix products sum the information faster than the kernel does."""


class LikelihoodDerivatives(NamedTuple):
    """The log-likelihood, and its derivatives in the hazards, which are levels by groups."""

    value: float
    gradient: FloatArray
    information: FloatArray
    """Minus the second derivatives at each level, as if the level of each loss had been observed."""


class GroupLikelihood:
    """The likelihood of the sampled wins and losses of `evidence`, discretised on `levels`."""

    def __init__(self, evidence: Evidence, levels: Levels) -> None:
        self.counts = np.column_stack([np.ones(len(evidence.actions)), evidence.actions])
        self.losses = evidence.sampled_losses
        shape = (len(self.counts), self.counts.shape[1], len(levels.hazards), 4)
        cells = np.empty(2 * len(levels.bids), np.int64)
        sample = np.ascontiguousarray(evidence.sample)
        cells = cells[: _list_cells.call(sample, levels.bids, levels.prices, *shape[1:3], cells)]
        if math.prod(shape) <= len(cells):  # Counting is faster than sorting.
            repeats = (repeats := np.bincount(cells))[cells := np.flatnonzero(repeats)]
        else:
            cells, repeats = np.unique(cells, return_counts=True)
        self._cells = np.column_stack([*np.unravel_index(cells, shape), repeats])

        # The missing information varies slowly with the action, so it is computed for a few bins of actions.
        loss_rows = np.flatnonzero(self.losses > 0)
        loss_rows = loss_rows[np.argsort(evidence.sizes[loss_rows], kind="stable")]
        edges = np.unique(np.arange(_MAX_ACTION_BINS) * len(loss_rows) // _MAX_ACTION_BINS)[: len(loss_rows)]
        self._bin_losses = np.add.reduceat(self.losses[loss_rows], edges)
        weighted_counts = np.add.reduceat(self.counts[loss_rows] * self.losses[loss_rows, None], edges)
        self._bin_counts = weighted_counts / self._bin_losses[:, None]

    def compute_derivatives(self, hazards: FloatArray) -> LikelihoodDerivatives:
        """Return the log-likelihood and its derivatives at `hazards`, which are levels by groups."""
        levels, groups = hazards.shape
        gradient, information = np.zeros((levels, groups)), np.zeros((levels, groups, groups))
        scratch = np.empty((5, levels)), np.zeros((levels, groups)), np.empty(groups, np.int64)
        deferred = np.empty((levels, len(self.counts) * (groups > _MAX_LOOPED_GROUPS)))
        value = _accumulate_derivatives.call(
            hazards, self.counts, self.losses, self._cells, gradient, information, deferred, *scratch
        )
        if deferred.size:
            counts = self.counts.astype(np.float32)  # Twice as fast, and the counts are exact.
            for level, curvatures in enumerate(deferred.astype(np.float32)):
                for sign in (1, -1):  # The product of a matrix with its own transpose takes half the time.
                    sent = counts[rows := np.flatnonzero(sign * curvatures > 0)]
                    sent *= np.sqrt(sign * curvatures[rows, None])
                    information[level] -= sign * (sent.T @ sent)
        return LikelihoodDerivatives(value, gradient, information)

    def compute_missing_information(self, hazards: FloatArray, design: Design) -> FloatArray:
        """Return the information in the losses' levels, at `hazards`, in the parameters of `design`."""
        totals = hazards @ self._bin_counts.T
        probabilities = compute_top_bid_weights(totals) * hazards[:, :1]
        probabilities /= probabilities.sum(axis=0)
        scores = np.ascontiguousarray(design.compute_jacobian(hazards[:, None, :] * self._bin_counts))
        scratch = np.empty((2, design.parameter_count))
        _compute_loss_scores.call(
            totals, probabilities, self._bin_losses, design.outside_jacobian, scratch, scores
        )
        scores = scores.reshape(-1, design.parameter_count)
        return scores.T @ scores


def compute_top_bid_weights(totals: FloatArray) -> FloatArray:
    """Return the probability that one bidder has the top bid at a level, divided by that bidder's hazard.

    `totals`, the total hazards, and the result are levels by actions.
    """
    weights = np.exp(np.cumsum(totals, axis=0) - totals.sum(axis=0)) * -np.expm1(-totals) / totals
    weights[0] = np.exp(totals[0] - totals.sum(axis=0)) / totals[0]  # Includes all lower values.
    return weights + 1e-300


@kernel("i8(f8[:, ::1], i8[::1], i8[::1], i8, i8, i8[::1])")
def _list_cells(
    sample: FloatArray, bids: IntArray, prices: IntArray, group_count: int, level_count: int, cells: IntArray
) -> int:
    """Write the flat index (action, winner, level, kind) of each event to `cells`. Return their number."""
    count = 0
    for win in range(len(bids)):
        first_cell = (int(sample[0, win]) * group_count + int(sample[1, win]) + 1) * level_count
        kind = _UNPRICED if prices[win] < 0 else _BID if prices[win] < bids[win] else _TIE
        cells[count], cells[count + 1] = (
            (first_cell + bids[win]) * 4 + kind,
            (first_cell + prices[win]) * 4 + _PRICE,
        )
        count += 1 + (kind == _BID)
    return count


@kernel("void(f8[:, ::1], f8[:, ::1], f8[::1], f8[:, ::1], f8[:, ::1], f8[:, :, ::1])")
def _compute_loss_scores(
    totals: FloatArray,
    probabilities: FloatArray,
    losses: FloatArray,
    outside_jacobian: FloatArray,
    scratch: FloatArray,
    scores: FloatArray,
) -> None:
    """Turn `scores`, the Jacobian of `totals`, into the score of a loss at each level and action.

    The scores are centred over the levels, and weighted so that their squares sum to the information.
    """
    cumulative, mean = scratch[0], scratch[1]
    for action in range(len(losses)):
        scratch[:] = 0.0
        for level in range(len(totals)):
            total, probability, score = (
                max(totals[level, action], 1e-4),
                probabilities[level, action],
                scores[level, action],
            )
            log_q_slope = 1 / math.expm1(min(total, 50.0)) - 1 / total
            for index in range(len(score)):
                cumulative[index] += score[index]
                score[index] = cumulative[index] + log_q_slope * score[index] + outside_jacobian[level, index]
                mean[index] += probability * score[index]
        for level in range(len(totals)):
            weight, score = math.sqrt(probabilities[level, action] * losses[action]), scores[level, action]
            for index in range(len(score)):
                score[index] = (score[index] - mean[index]) * weight


@inline_kernel
def _compute_q(total: float) -> tuple[float, float, float]:
    """Return q(T) = (1 − e^−T) / T and its first two derivatives at T = `total`."""
    if total < 1e-3:
        return (
            1 - total * (1 / 2 - total * (1 / 6 - total / 24)),
            total * (1 / 3 - total / 8) - 0.5,
            1 / 3 - total / 4,
        )
    exp_minus_one = math.expm1(-total)
    slope = (1 + exp_minus_one + exp_minus_one / total) / total
    return -exp_minus_one / total, slope, -(1 + exp_minus_one + 2 * slope) / total


@inline_kernel
def _compute_log_factor(
    kind: int, own: float, total: float
) -> tuple[float, float, float, float, float, float]:
    """Return ln of a level's factor at x = `own`, T = `total`, and its derivatives in x, T, xx, xT and TT."""
    others = max(total - own, 1e-9 * total)
    if kind <= _PRICE:
        hazard = own if kind == _BID else others
        probability = -math.expm1(-hazard)
        slope = (1 - probability) / probability
        curvature = -slope / probability
        if kind == _BID:
            return math.log(probability), slope, 0.0, curvature, 0.0, 0.0
        return math.log(probability), -slope, slope, curvature, -curvature, curvature
    h, t, tt = _compute_q(total)
    x = xx = xt = 0.0
    if kind == _TIE:
        (q, slope, curvature), others_below = _compute_q(own), math.exp(-others)
        h, t, tt = (
            max(h - others_below * q, 1e-6 * h * min(others, 1.0)),
            t + others_below * q,
            tt - others_below * q,
        )
        x, xx, xt = (
            -others_below * (q + slope),
            -others_below * (q + 2 * slope + curvature),
            others_below * (q + slope),
        )
    x, t = x / h, t / h
    return math.log(own * h), 1 / own + x, t, xx / h - x * x - 1 / own**2, xt / h - x * t, tt / h - t * t


@kernel(
    "f8(f8[:, ::1], f8[:, ::1], f8[::1], i8[:, ::1], f8[:, ::1], f8[:, :, ::1],"
    " f8[:, ::1], f8[:, ::1], f8[:, ::1], i8[::1])"
)
def _accumulate_derivatives(
    hazards: FloatArray,
    counts: FloatArray,
    losses: FloatArray,
    cells: IntArray,
    gradient: FloatArray,
    information: FloatArray,
    deferred: FloatArray,
    scratch: FloatArray,
    entering: FloatArray,
    members: IntArray,
) -> float:
    """Add the derivatives to `gradient` and `information`, and return the log-likelihood.

    `cells` are rows of (action, winner, level, kind, repeats), sorted by action. `entering` counts each
    group's bidders that enter the risk set at a level: they are known to lie at or below it, and below no
    lower one. Unless `deferred` is empty, it receives the second derivative in the total hazard by level
    and action, and `information` lacks that term.
    """
    levels, groups = hazards.shape
    totals, slopes, curvatures, censored_weights, probabilities = (
        scratch[0],
        scratch[1],
        scratch[2],
        scratch[3],
        scratch[4],
    )
    value, cell = 0.0, 0
    for action in range(len(counts)):
        count, depth, loss_probability = counts[action], 0.0, 0.0
        member_count = 0
        for group in range(groups):
            members[member_count] = group
            member_count += count[group] != 0
        sent_groups = members[:member_count]
        for level in range(levels - 1, -1, -1):
            total = 0.0
            for group in sent_groups:
                total += count[group] * hazards[level, group]
            totals[level], slopes[level], curvatures[level], censored_weights[level] = total, 0.0, 0.0, 0.0
            if losses[action] > 0:
                probabilities[level] = (
                    hazards[level, 0] * math.exp(-depth) * (_compute_q(total)[0] if level else 1 / total)
                )
                loss_probability += probabilities[level]
            depth += total

        next_loss = 0 if losses[action] > 0 else levels
        while next_loss < levels or (cell < len(cells) and cells[cell, 0] == action):
            if next_loss < levels:  # Distribute the losses over the levels by probability.
                winner, level, kind = 0, next_loss, _UNPRICED
                weight = losses[action] * probabilities[level] / loss_probability
                next_loss += 1
                if weight < 1e-9:
                    continue
                value -= weight * math.log(probabilities[level] / loss_probability)
            else:
                winner, level, kind, weight = (
                    cells[cell, 1],
                    cells[cell, 2],
                    cells[cell, 3],
                    float(cells[cell, 4]),
                )
                cell += 1
            own, total = hazards[level, winner], totals[level]
            if winner == 0 and level == 0:  # Includes all lower values.
                log_factor, x, t = math.log(own / total), 1 / own, -1 / total
                xx, xt, tt = -x * x, 0.0, t * t
            else:
                log_factor, x, t, xx, xt, tt = _compute_log_factor(kind, own, total)
            value += weight * log_factor
            gradient[level, winner] += weight * x
            information[level, winner, winner] -= weight * xx
            slopes[level] += weight * t
            curvatures[level] += weight * tt
            if xt != 0.0:
                for group in sent_groups:
                    information[level, winner, group] -= 2 * weight * xt * count[group]
            censored_weights[level] += weight * (kind != _BID)
            entering[level, winner] += weight * ((kind == _BID) - (kind == _PRICE))

        for level in range(levels):
            for group in sent_groups:
                gradient[level, group] += slopes[level] * count[group]
                entering[level, group] += censored_weights[level] * count[group]
            if deferred.size:
                deferred[level, action] = curvatures[level]
            elif curvatures[level] != 0.0:
                for group in sent_groups:
                    for other in sent_groups:
                        information[level, group, other] -= curvatures[level] * count[group] * count[other]
    for group in range(groups):
        exposure = 0.0
        for level in range(levels):
            value -= exposure * hazards[level, group]
            gradient[level, group] -= exposure
            exposure += entering[level, group]
            for other in range(group):
                mean = (information[level, group, other] + information[level, other, group]) / 2
                information[level, group, other] = information[level, other, group] = mean
    return value
