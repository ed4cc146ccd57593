"""Adjusting a screened log for how its actions were assigned: by context, by cluster or by period."""

from typing import NamedTuple

import numpy as np

from coalition_gym.advice import messages
from coalition_gym.advice.options import AdviceOptions
from coalition_gym.advice.screening import Adjustment, ScreenedLog
from coalition_gym.advice.segmentation import find_continuous_values, get_columns
from coalition_gym.estimator import fit_tiers
from coalition_gym.estimator.confounders import SIGNIFICANCE_LEVEL, LogSample, find_periods
from coalition_gym.estimator.covariates import Covariate, draw_sample_rows
from coalition_gym.estimator.cycles import convert_to_hours
from coalition_gym.estimator.doubly_robust import (
    Predictions,
    emulate_random_test,
    get_counts,
    impute_gains,
    predict_outcomes,
)
from coalition_gym.estimator.propensity import compute_weights, fit_strata
from coalition_gym.numerics.compiled import FloatArray
from coalition_gym.tables import AuctionLog
from coalition_gym.tables.auction_log import is_propensity
from coalition_gym.tables.labels import Labels
from coalition_gym.tables.log_columns import PROPENSITY

MIN_OVERLAP = 0.9
_TIME_BLOCKS = 32
HOUR, WEEKDAY, TIME = "the hour of the day", "the day of the week", "the time"


class Assignment(NamedTuple):
    """How a log's actions were assigned.

    Attributes:
        sample: the rows that were tested.
        confounders: the columns on which both the action and the outcome depend.
        propensity: the logged probability of each row's action, if the estimates need it.
        cluster: the id within which rows are dependent, if any.
        is_sequential: whether each period had one action.
        times: the columns that were derived from the time, by name.
        notes: remarks on the columns.
    """

    sample: LogSample
    confounders: list[Covariate]
    propensity: Covariate | None
    cluster: Covariate | None
    is_sequential: bool
    times: dict[str, Covariate]
    notes: tuple[str, ...]

    @property
    def is_confounded(self) -> bool:
        """Whether actions were played on unlike traffic."""
        return bool(self.confounders or self.propensity)


def infer_assignment(screened: ScreenedLog, options: AdviceOptions) -> Assignment:
    """Return how the actions of `screened` were assigned, from its columns and `options`."""
    log, sample = screened.log, LogSample(screened.auctions)
    covariates = {name: _convert_to_covariate(name, column) for name, column in get_columns(log).items()}
    times = _derive_time_covariates(screened)
    propensity, notes = _find_propensity(log, covariates, options.propensity_column)
    cluster = None if options.cluster_column is None else covariates[options.cluster_column]
    if not sample.has_several_actions:
        return Assignment(sample, [], None, cluster, False, times, notes)

    periods = _find_periods(screened, sample)
    if periods is None:
        cluster = cluster or sample.find_cluster_column(list(covariates.values()))
    elif not cluster and _depends_on_periods(screened, sample, times[TIME]):
        cluster = Covariate("period", periods)
    is_id_constant = cluster and sample.is_action_constant(cluster.values[sample.rows])
    confounders = sample.select_confounders(
        [*covariates.values(), *(times.values() if periods is None else ())],
        cluster.values if cluster and is_id_constant else None,
        bool(propensity and propensity.values.max() < 1),
    )
    has_hours = cluster and periods is not None and HOUR in times
    if has_hours and sample.is_action_constant(times[HOUR].values[sample.rows]):
        confounders += sample.select_confounders([times[HOUR]], None, False)  # A schedule is not random.
    if propensity and not (confounders or _is_propensity_needed(sample, propensity)):
        propensity = None
    return Assignment(sample, confounders, propensity, cluster, periods is not None, times, notes)


def adjust_log(
    screened: ScreenedLog, options: AdviceOptions, assignment: Assignment | None = None
) -> ScreenedLog:
    """Return `screened` with the auctions of an equivalent random test, and its `adjustment`.

    `assignment` is by default inferred from the log and `options`.
    """
    assignment = assignment or infer_assignment(screened, options)
    sample, confounders, propensity, cluster, is_sequential, times, notes = assignment
    log, auctions, doubts = screened.log, screened.auctions, []
    adjustment = Adjustment(is_sequential=is_sequential, **_measure_cycle(screened, sample, times))
    if is_sequential and (cluster or log.time is not None):
        doubts.append(messages.SEQUENTIAL_ASSIGNMENT)
    if (assignment.is_confounded or cluster) and auctions.won.any():
        classes = sample.classes.classify(auctions.actions.reshape(len(log), -1))
        exact_count = len(sample.classes.keys)
        counts = get_counts(auctions)
        strata = fit_strata(confounders, classes, auctions.weights)
        propensities = np.where(classes < exact_count, propensity.values, 1) if propensity else None
        weighting = compute_weights(strata, classes, counts, propensities)
        # Three actions that every context played can bracket the best one.
        largest_overlaps = np.sort(weighting.overlaps[:exact_count])[-3:]
        overlap = float(largest_overlaps[:1].sum()) if assignment.is_confounded else 1.0
        if overlap < MIN_OVERLAP and TIME in times and not is_sequential:
            blocks, is_fixed = times[TIME].values, weighting.is_deterministic[strata]
            keep_mask = (np.bincount(blocks, is_fixed) < 0.2 * np.bincount(blocks))[blocks]
            if 0 < (kept_count := np.count_nonzero(keep_mask)) < len(log) and auctions.won[keep_mask].any():
                note = messages.format_random_periods(int(kept_count), len(log))
                return adjust_log(screened.take(keep_mask)._replace(notes=(*screened.notes, note)), options)
        del strata, propensities

        gains = impute_gains(auctions)
        predictions = predict_outcomes(auctions, gains, confounders)
        clusters = np.unique(cluster.values, return_inverse=True)[1] if cluster else None
        auctions = emulate_random_test(
            auctions, gains, classes, exact_count, weighting, predictions, clusters
        )
        ratios = np.bincount(classes, counts) / np.maximum(np.bincount(classes, auctions.weights), 1e-300)
        adjustment = adjustment._replace(
            confounders=tuple(covariate.name for covariate in confounders),
            propensity_column=propensity.name if propensity else None,
            cluster_column=cluster.name if cluster else None,
            cluster_count=0 if clusters is None else int(clusters.max()) + 1,
            overlap=min(overlap, 1.0),
            classes=sample.classes,
            count_ratios=ratios,
        )
        if assignment.is_confounded:
            adjustment = _add_logged_rewards(adjustment, screened, gains, predictions)
        if overlap < MIN_OVERLAP:
            doubts.append(messages.format_no_overlap(adjustment.confounders, overlap))
        notes += messages.list_adjustment_notes(adjustment)
    return screened._replace(
        auctions=auctions,
        adjustment=adjustment,
        doubts=(*screened.doubts, *doubts),
        notes=(*screened.notes, *notes),
    )


def _convert_to_covariate(name: str, column: Labels | np.ndarray) -> Covariate:
    if isinstance(column, Labels):  # A column of segments is read as labels, even if it holds numbers.
        numbers = find_continuous_values(column)
        return Covariate(name, column.codes if numbers is None else numbers)
    return Covariate(name, column.astype("M8[h]").view(np.int64) if column.dtype.kind == "M" else column)


def _derive_time_covariates(screened: ScreenedLog) -> dict[str, Covariate]:
    """Return the hour and weekday where the calendar is known, and the day or else a block of rows."""
    row_count, times = len(screened.log), screened.times
    if not screened.is_chronological:
        return {}
    edges = np.arange(1, _TIME_BLOCKS) * row_count // _TIME_BLOCKS
    edges = edges if times is None else np.searchsorted(times, times[edges])
    columns = {
        TIME: np.repeat(np.arange(_TIME_BLOCKS, dtype=np.uint8), np.diff(edges, prepend=0, append=row_count))
    }
    if (hours := convert_to_hours(times)) is not None:
        np.floor(hours, out=hours)
        starts = np.flatnonzero(np.append(True, hours[1:] != hours[:-1]))
        days, hours_of_day = np.divmod(hours[starts], 24)
        by_hour = {HOUR: hours_of_day, WEEKDAY: days % 7}
        by_hour |= {TIME: days - days[0]} if 7 < days[-1] - days[0] < 256 else {}
        lengths = np.diff(starts, append=row_count)
        calendar = {name: values.astype(np.uint8).repeat(lengths) for name, values in by_hour.items()}
        columns = calendar if TIME in calendar else calendar | columns
    return {name: Covariate(name, values, True) for name, values in columns.items()}


def _find_propensity(
    log: AuctionLog, covariates: dict[str, Covariate], name: str | None
) -> tuple[Covariate | None, tuple[str, ...]]:
    """Remove the propensity from `covariates` and return it, or a note on why that column is not one."""
    names, rows = list(covariates), draw_sample_rows(len(log), 200_000)
    matches = [name] if name is not None else [names[index] for index in PROPENSITY.find_matches(names)]
    matches += [key for key in names if is_propensity(log.size[rows], covariates[key].values[rows])]
    if not matches:
        return None, ()
    covariate = covariates[matches[0]]
    is_valid = (covariate.values > 0) & (covariate.values <= 1) & (not covariate.is_label)
    if not is_valid.all():
        problem = f"in {log.format_location(int(is_valid.argmin()))} it is not above 0 and at most 1"
    else:
        inverses = 1 / covariate.values[rows]
        totals, variances = (np.bincount(log.size[rows], (inverses / len(rows)) ** power) for power in (1, 2))
        if (
            log.campaigns is not None
            or log.count is not None
            or (totals < 1.5 + 5 * np.sqrt(variances)).all()
        ):
            return covariates.pop(covariate.name), ()
        problem = "the sizes occur far more often than it implies"
    message = f"{covariate.name!r} is not the probability of each row's action: {problem}"
    if name is not None:
        raise ValueError(f"propensity_column {message}")
    return None, (f"The column {message}. The probabilities were estimated instead.",)


def _is_propensity_needed(sample: LogSample, propensity: Covariate) -> bool:
    """Whether `propensity` varies among the rows of one action, or shows actions without overlap."""
    is_deterministic = np.mean(propensity.values[sample.rows] == 1) > 1 - MIN_OVERLAP
    return bool(is_deterministic or sample.measure_outcome_association(propensity).testable_share > 0)


def _find_periods(screened: ScreenedLog, sample: LogSample) -> np.ndarray | None:
    """Return the period of each row if each period had one action, and otherwise None."""
    times = screened.times
    is_coarse = times is not None and np.count_nonzero(times[1:] != times[:-1]) < screened.log.auctions / 20
    if times is not None and is_coarse:  # Rows with equal times may have been sorted by action.
        return times.view(np.int64) if sample.is_action_constant(times[sample.rows]) else None
    return find_periods(screened.auctions.actions) if screened.is_chronological else None


def _depends_on_periods(screened: ScreenedLog, sample: LogSample, blocks: Covariate) -> bool:
    """Whether outcomes vary in time or, in a log with times, no single parametric market fits all periods."""
    if sample.measure_outcome_association(blocks).p_value < 10 * SIGNIFICANCE_LEVEL:
        return True
    if screened.times is None:
        return False
    model = fit_tiers(screened.compute_evidence(), 1).selected_model
    return model is None or model.name == "free"


def _measure_cycle(screened: ScreenedLog, sample: LogSample, times: dict[str, Covariate]) -> dict:
    """Return the `Adjustment` fields of the longest cycle on which the outcome depends."""
    for name, days in ((WEEKDAY, 7), (HOUR, 1)):
        if name in times and sample.measure_outcome_association(times[name]).p_value < SIGNIFICANCE_LEVEL:
            hours = convert_to_hours(screened.times)
            assert hours is not None
            return {"cycle_days": days, "daily_auctions": 24 * screened.log.auctions / (hours[-1] - hours[0])}
    return {}


def _add_logged_rewards(
    adjustment: Adjustment, screened: ScreenedLog, gains: FloatArray, predictions: Predictions
) -> Adjustment:
    """Return `adjustment` with the rewards of the logged policy, over all rows and at the end."""
    weights, start = screened.auctions.weights, len(gains) * 9 // 10
    if {HOUR, WEEKDAY, TIME} & set(adjustment.confounders) and (
        hours := convert_to_hours(screened.times)
    ) is not None:
        start = min(start, int(np.searchsorted(hours, hours[-1] - 7 * 24)))  # The policy of a whole cycle.
        adjustment = adjustment._replace(present_start=start)
    contexts, sizes, _, rewards, _ = predictions
    counts, context_means = get_counts(screened.auctions), rewards.mean(axis=1)
    # The ratio to each context's mean over the sizes compares policies apart from the mix of traffic.
    efficiencies = [
        (rewards[contexts[rows], sizes[rows]] * counts[rows]).sum()
        / (np.bincount(contexts[rows], counts[rows], len(rewards)) @ context_means)
        for rows in (slice(start if screened.is_chronological else 0, None), slice(None))
    ]
    mean, count = np.average(gains, weights=weights), len(gains) if weights is None else weights.sum()
    error = np.sqrt(np.average((gains - mean) ** 2, weights=weights) / count) / (mean or 1)
    return adjustment._replace(
        played_reward=float(mean),
        played_error=float(error),
        present_ratio=float(efficiencies[0] / efficiencies[1]),
    )
