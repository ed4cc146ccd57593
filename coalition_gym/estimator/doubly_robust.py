"""Doubly robust estimates of each action's reward, expressed as the auctions of an equivalent random test.

The estimate of action a is M(a) Σ w y / Σ w m, summed over its rows. Here y is the gain, w the inverse
propensity, m the hierarchical model's prediction, and M(a) its mean over all traffic. It is consistent if
either w or m is right. The reward models then fit these rows as they fit any others.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from coalition_gym.estimator.auctions import Auctions
from coalition_gym.estimator.covariates import BATCH_ROWS, Covariate, combine_codes, draw_sample_rows
from coalition_gym.estimator.hierarchical import HierarchicalModel
from coalition_gym.estimator.hierarchical_basis import SegmentPolicy
from coalition_gym.estimator.hierarchical_evidence import ColumnKind, ContextEvidence
from coalition_gym.estimator.propensity import Weighting
from coalition_gym.numerics.compiled import FloatArray, IntArray

_MAX_CONTEXTS, _MAX_INTERVALS, _MAX_SIZES = 2048, 32, 64
EXTRAPOLATION_ERROR = 0.3
"""The relative error of the model's prediction for traffic in which an action was never played."""
PRIOR_CLUSTER_VARIANCE, _PRIOR_CLUSTER_COUNT = 0.15**2, 2
"""The prior of the relative variance between clusters, and its weight in clusters."""
_PRIOR_WINS = 50


class Predictions(NamedTuple):
    """The outcome model, as tables by context and size.

    Attributes:
        contexts, sizes: each row's indices into the tables.
        win_rates, rewards: the tables.
        grid: the sizes of their columns.
    """

    contexts: np.ndarray
    sizes: np.ndarray
    win_rates: FloatArray
    rewards: FloatArray
    grid: np.ndarray

    def find_size_indices(self, sizes: np.ndarray) -> np.ndarray:
        """Return the index of the nearest size in `grid` to each of `sizes`."""
        return _find_nearest(self.grid, sizes)


def _find_nearest(grid: np.ndarray, sizes: np.ndarray) -> np.ndarray:
    return np.searchsorted((grid[1:] + grid[:-1]) / 2, np.arange(sizes.max() + 1)).astype(np.uint8)[sizes]


def get_counts(auctions: Auctions) -> FloatArray:
    """Return the number of auctions that each row represents, as a read-only array."""
    return np.broadcast_to(1.0 if auctions.weights is None else auctions.weights, len(auctions.won))


def sum_cells(auctions: Auctions, gains: FloatArray, cells: np.ndarray, cell_count: int = 0) -> FloatArray:
    """Return the `ContextEvidence.totals` of `auctions` and their `gains`, by their indices `cells`."""
    weights, rows = auctions.weights, np.flatnonzero(auctions.won)  # Indices are faster than a random mask.
    counts = np.bincount(cells, weights, cell_count)
    cells, gains, weights = cells[rows], gains[rows], None if weights is None else weights[rows]
    weighted_gains = gains if weights is None else weights * gains
    wins, sums, squares = (
        np.bincount(cells, terms, len(counts)) for terms in (weights, weighted_gains, weighted_gains * gains)
    )
    return np.array([counts, wins, wins, sums, squares], np.float64)


def impute_gains(auctions: Auctions) -> FloatArray:
    """Return the gains, with an unpriced win's bid times its size's ratio of gains to bids.

    Without any price the bids stand for the gains.
    """
    if auctions.gains is None or not (is_unpriced := np.isnan(auctions.gains)).any():
        return auctions.bids if auctions.gains is None else auctions.gains
    sizes = auctions.actions.reshape(len(is_unpriced), -1).sum(axis=1)
    gains, bids = (np.bincount(sizes, np.where(is_unpriced, 0, x)) for x in (auctions.gains, auctions.bids))
    ratios = np.where(bids > 0, gains, gains.sum()) / np.where(bids > 0, bids, bids.sum() or 1)
    return np.where(is_unpriced, np.nan_to_num(auctions.bids * ratios[sizes]), auctions.gains)


def predict_outcomes(
    auctions: Auctions,
    gains: FloatArray,
    confounders: Sequence[Covariate],
    other_sizes: Sequence[int] | np.ndarray = (),
) -> Predictions:
    """Fit the hierarchical model to `auctions` and their `gains`, with binned `confounders` as context.

    The predictions cover the sizes played, and `other_sizes`.
    """
    sizes = auctions.actions.reshape(len(gains), -1).sum(axis=1, dtype=np.int32)
    grid = np.union1d(np.flatnonzero(np.bincount(sizes)), other_sizes)
    if len(grid) > _MAX_SIZES:
        grid = np.unique(np.rint(np.geomspace(grid[0], grid[-1], _MAX_SIZES)))
    size_indices = _find_nearest(grid, sizes)
    contexts, table, kinds = _encode_contexts(confounders, len(gains))
    totals = sum_cells(auctions, gains, contexts * np.int64(len(grid)) + size_indices)
    used, evidence = np.flatnonzero(totals[0]), ContextEvidence(kinds)
    evidence.add_totals(table[used // len(grid)], grid[used % len(grid)], totals[:, used])
    model = HierarchicalModel(policy=SegmentPolicy.from_evidence(evidence))
    win_rates, amounts = model.fit(evidence).mode.predict_outcomes(grid, table)
    return Predictions(contexts, size_indices, win_rates[:, 0], (win_rates * amounts)[:, 0], grid)


def _encode_contexts(
    confounders: Sequence[Covariate], row_count: int
) -> tuple[np.ndarray, FloatArray, tuple[ColumnKind, ...]]:
    """Return each row's context index, the distinct context rows, and the kinds of their entries."""
    confounders = confounders or [Covariate("", np.broadcast_to(0, row_count))]
    rows = draw_sample_rows(row_count, 100_000)
    all_bins = [covariate.make_bins(rows, _MAX_INTERVALS, _MAX_CONTEXTS - 1) for covariate in confounders]
    while np.prod(code_counts := [float(bins.code_count) for bins in all_bins]) > _MAX_CONTEXTS:
        index = int(np.argmax(code_counts))
        all_bins[index] = confounders[index].make_bins(rows, *[int(0.7 * code_counts[index]) - 1] * 2)
    shape, contexts = [bins.code_count for bins in all_bins], np.empty(row_count, np.int32)
    for start in range(0, row_count, BATCH_ROWS):
        batch = slice(start, start + BATCH_ROWS)
        codes = [
            bins.encode(values[batch]) for bins, (_, values, _) in zip(all_bins, confounders, strict=True)
        ]
        contexts[batch] = np.ravel_multi_index(codes, shape)
    is_used = np.bincount(contexts) > 0
    table = np.column_stack(np.unravel_index(np.flatnonzero(is_used), shape)).astype(np.float64)
    for column, bins in zip(table.T, all_bins, strict=True):
        if not bins.is_exact:  # The logit of an interval's rank is unaffected by skew.
            ranks = np.where(column <= len(bins.keys), column + 0.5, np.nan) / (len(bins.keys) + 1)
            column[:] = np.log(ranks / (1 - ranks))
    kinds: tuple[ColumnKind, ...] = tuple("category" if bins.is_exact else "number" for bins in all_bins)
    return (np.cumsum(is_used, dtype=np.int32) - 1)[contexts], table, kinds


def emulate_random_test(
    auctions: Auctions,
    gains: FloatArray,
    classes: np.ndarray,
    exact_class_count: int,
    weighting: Weighting,
    predictions: Predictions,
    clusters: IntArray | None,
) -> Auctions:
    """Return `auctions` with weights and amounts that give each class its estimate and its standard error.

    Args:
        auctions: the rows, with weights that count auctions.
        gains: their `impute_gains`.
        classes: the class of each row's action.
        exact_class_count: the number of leading classes that hold a single action.
        weighting: the inverse propensities.
        predictions: the outcome model.
        clusters: the index of each row's cluster, or None if rows are independent.
    """
    # All but the weights and the outcomes is constant within a cell: one context, size and class.
    contexts, sizes, win_rates, rewards, _ = predictions
    cells = combine_codes(contexts * rewards.shape[1] + sizes, classes)
    rows = np.empty(cells.max() + 1, np.int64)
    rows[cells] = np.arange(len(cells))
    contexts, sizes, cell_classes = contexts[rows], sizes[rows], classes[rows]
    counts, wins, _, sums, squares = sum_cells(auctions, gains, cells)
    row_weights = weighting.weights
    row_squares = row_weights**2 / get_counts(auctions)
    weights, squared_weights = np.bincount(cells, row_weights), np.bincount(cells, row_squares)

    def sum_classes(terms: FloatArray) -> FloatArray:
        return np.maximum(
            np.bincount(cell_classes, terms), 1e-100
        )  # An empty class's square must be positive.

    means, win_rates, totals = rewards[contexts, sizes], win_rates[contexts, sizes], sum_classes(weights)
    mean_rewards = (np.bincount(contexts, counts, len(rewards)) @ rewards / counts.sum())[sizes]
    factors = (sum_classes(weights * mean_rewards) / sum_classes(weights * means))[cell_classes]
    # A band's rows differ in action, so each is adjusted alone.
    factors = np.where(cell_classes < exact_class_count, factors, mean_rewards / means)

    # Variances come from the model: the few rows with large weights would estimate them poorly.
    pooled = _PRIOR_WINS * sums.sum() / max(wins.sum(), 1)
    means *= ((sum_classes(sums) + pooled) / (sum_classes(counts * means) + pooled))[cell_classes]
    wins, moments = sum_classes(wins), sum_classes(squares * (win_rates / means) ** 2)
    moments = (moments + _PRIOR_WINS * moments.sum() / wins.sum()) / (wins + _PRIOR_WINS)
    variances = means**2 * (np.maximum(moments, 1.5)[cell_classes] / win_rates - 1)
    predicted_totals = sum_classes(weights * means)
    errors = sum_classes(squared_weights * variances) / predicted_totals**2
    if clusters is not None:
        terms = row_weights * gains, row_weights * means[cells], row_squares * variances[cells]
        errors += _estimate_cluster_variances(combine_codes(clusters, classes), classes, *terms)
    # Errors of extrapolation are correlated between the classes, so smoothing must not average them away.
    errors += np.count_nonzero(weighting.overlaps) * (EXTRAPOLATION_ERROR * (1 - weighting.overlaps)) ** 2
    relative_variances = sum_classes(weights * (variances + means**2)) * totals / predicted_totals**2 - 1
    effective_counts = np.minimum(np.maximum(relative_variances, 0.5) / errors, sum_classes(counts))
    factors = factors[cells]
    return auctions._replace(
        bids=auctions.bids * factors,
        gains=None if auctions.gains is None else np.multiply(auctions.gains, factors, out=factors),
        weights=row_weights * (effective_counts / totals)[cell_classes][cells],
    )


def _estimate_cluster_variances(
    cells: IntArray, classes: np.ndarray, gains: FloatArray, means: FloatArray, variances: FloatArray
) -> FloatArray:
    """Return the relative variance that a random factor for each of `cells` adds to each class's mean.

    The factors' variance is estimated by the method of moments from all classes together.
    """
    cell_classes = np.empty(cells.max() + 1, np.int64)
    cell_classes[cells] = classes
    gains, means, variances = (np.bincount(cells, terms) for terms in (gains, means, variances))
    class_gains, class_means = (np.bincount(cell_classes, terms)[cell_classes] for terms in (gains, means))
    leverages = means / class_means
    concentrations = np.bincount(cell_classes, leverages**2)
    expected = np.maximum(class_gains * leverages, 1e-300)
    # The expected square of a residual, which is from its class's mean, per unit of the factors' variance.
    exposures = means * (1 - 2 * leverages + concentrations[cell_classes])
    excess = np.sum(
        means * (gains / expected - 1) ** 2 * (class_gains > 0) - (1 - leverages) * variances / means
    )
    freedom = exposures.sum() ** 2 / max(float(exposures @ means), 1e-300)
    variance = max(excess, 0) / max(exposures.sum(), 1e-300)
    variance = (freedom * variance + _PRIOR_CLUSTER_COUNT * PRIOR_CLUSTER_VARIANCE) / (
        freedom + _PRIOR_CLUSTER_COUNT
    )
    return concentrations * variance * (1 + 3 / (freedom + _PRIOR_CLUSTER_COUNT))  # As Student's t widens.
