"""Advice on sizes for many small segments, which share strength through the hierarchical model."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import cache, partial
from typing import cast

import numpy as np

from coalition_gym.actions import SizeActions
from coalition_gym.advice import messages
from coalition_gym.advice.adjustment import infer_assignment
from coalition_gym.advice.adviser import Adviser, Recommendation
from coalition_gym.advice.log_checks import CheckedLog
from coalition_gym.advice.pipeline import run_pipeline
from coalition_gym.advice.plan import Plan, make_even_plan
from coalition_gym.advice.policy_value import evaluate_policy
from coalition_gym.advice.posterior import Z_SCORE_95, Gain, RewardPosterior
from coalition_gym.advice.results import Advice, BaseAdvice, SegmentAdvice
from coalition_gym.advice.screening import screen_log
from coalition_gym.advice.segmentation import Segmentation, assign_folds
from coalition_gym.estimator.doubly_robust import get_counts, impute_gains, sum_cells
from coalition_gym.estimator.hierarchical import HierarchicalModel, HierarchicalPosterior, RewardSurfaces
from coalition_gym.estimator.hierarchical_basis import SegmentPolicy
from coalition_gym.estimator.hierarchical_evidence import ContextEvidence
from coalition_gym.numerics.compiled import FloatArray, IntArray

_FOLD_COUNT, _GRID_LENGTH, _DRAW_COUNT, _BATCH_SEGMENTS = 5, 48, 200, 250
_FOLD_INFLATION = math.sqrt(2)
"""Each fold trains the others' policies, which at worst doubles the variance of a cross-validated gain."""


def advise_shared_segments(
    adviser: Adviser, checked: CheckedLog, segmentation: Segmentation
) -> SegmentAdvice | None:
    """Return the advice of `Adviser.share_segments`."""
    log, options = checked.log, checked.options
    assert log.segment is not None
    if log.gain is None or log.won.all() or not log.won.any():
        return None
    # Without times, a log that is sorted by segment would seem to change.
    is_grouped = log.time is None and np.count_nonzero(np.diff(log.segment.codes)) < 2 * len(
        log.segment.names
    )
    screened = screen_log(checked, adviser.get_auctions, is_ordered=not is_grouped)
    action_set = SizeActions(adviser.get_max_size([screened.log], options))
    overall, recommendation = run_pipeline(adviser, screened, action_set, options)
    adjusted = recommendation.analysis.screened
    if not overall.has_observed_gains:
        return None
    if len(adjusted.log) < len(screened.log):
        auctions = adviser.get_auctions(adjusted.log)._replace(weights=adjusted.log.count)
        screened = screened._replace(log=adjusted.log, auctions=auctions)
    assert screened.log.segment is not None
    codes = screened.log.segment.codes
    # The model itself adjusts for the categories that define the segments, but not within a number's decile.
    kinds = {log.columns.get("segment", "segment"): "category"}
    kinds |= zip(segmentation.labels, segmentation.kinds, strict=True)
    other_confounders = [name for name in overall.adjusted_for if kinds.get(name) != "category"]
    needs_weights = (
        other_confounders
        or overall.cluster_column
        or (overall.propensity_column and not overall.adjusted_for)
    )
    auctions = (adjusted if needs_weights else screened).auctions
    played = np.flatnonzero(np.bincount(auctions.actions))
    grid = np.rint(np.geomspace(1, action_set.max_size, _GRID_LENGTH)).astype(np.int64)
    grid = np.union1d(grid, played[played <= action_set.max_size] if len(played) <= _GRID_LENGTH else grid)

    folds, shape = (
        assign_folds(screened.log, overall.cluster_column, _FOLD_COUNT),
        (len(log.segment.names), len(played)),
    )
    cells, cell_indices = np.unique(
        codes.astype(np.int64) * len(played) + played.searchsorted(auctions.actions), return_inverse=True
    )
    cell_segments, cell_sizes = np.unravel_index(cells, shape)
    totals = sum_cells(
        auctions, impute_gains(auctions), cell_indices * _FOLD_COUNT + folds, len(cells) * _FOLD_COUNT
    )
    totals = totals.reshape(len(totals), -1, _FOLD_COUNT)

    def fit_model(model: HierarchicalModel, fold_mask: np.ndarray) -> HierarchicalPosterior:
        evidence = ContextEvidence(segmentation.kinds)
        evidence.add_totals(segmentation.contexts[cell_segments], played[cell_sizes], totals @ fold_mask)
        return model._replace(
            policy=SegmentPolicy.from_evidence(evidence) if overall.adjusted_for else None
        ).fit(evidence)

    posterior, held_out_sizes = (
        fit_model(HierarchicalModel(), np.ones(_FOLD_COUNT)),
        np.empty(len(codes), np.int32),
    )
    for fold in np.unique(folds) if len(np.unique(folds)) > 1 else ():
        fold_posterior = fit_model(
            HierarchicalModel(variances=posterior.variances), np.arange(_FOLD_COUNT) != fold
        )
        held_out_sizes[folds == fold] = grid[
            fold_posterior.rewards(grid, segmentation.contexts).argmax(axis=1)
        ][codes[folds == fold]]
    counts = np.bincount(codes, screened.log.count, shape[0])
    segment_rewards = posterior.rewards(grid, segmentation.contexts)
    rewards = counts @ segment_rewards / counts.sum()
    common_size = int(grid[rewards.argmax()])
    if len(np.unique(folds)) == 1:
        held_out_sizes[:] = common_size

    assignment = infer_assignment(screened, options)
    gain = evaluate_policy(screened, assignment, held_out_sizes, common_size)
    policy = evaluate_policy(screened, assignment, held_out_sizes)
    segment_gain = _make_gain(
        gain.model_value + gain.correction, _FOLD_INFLATION * gain.error, rewards.max(), overall
    )
    present_gain = _make_gain(
        policy.model_value + policy.correction - overall.present_reward,
        policy.error,
        overall.present_reward,
        overall,
    )

    logged = screened.auctions._replace(weights=screened.log.count)
    recent_weights = np.where(np.arange(len(codes)) >= 0.9 * len(codes) * screened.is_chronological, 1, 1e-9)
    cell_totals = np.vstack([played[cell_sizes], sum_cells(logged, impute_gains(logged), cell_indices)])
    parts = np.split(cell_totals, np.searchsorted(cell_segments, np.arange(1, shape[0])), axis=1)
    grid_indices = np.searchsorted(np.sqrt(grid[1:] * grid[:-1]), played)[cell_sizes]
    # By segment and size, the shares of the logged policy and of the present one.
    policies = np.zeros((shape[0], 2, len(grid)))
    for index, weights in enumerate(
        (cell_totals[1], np.bincount(cell_indices, recent_weights * get_counts(logged)))
    ):
        np.add.at(policies[:, index], (cell_segments, grid_indices), weights)
    policies[~policies.any(axis=(1, 2)), :, 0] = 1.0
    policies /= policies.sum(axis=2, keepdims=True)

    iterate_samples = partial(
        _iterate_samples, posterior.mode, posterior.draw_surfaces(_DRAW_COUNT, np.random.default_rng(0)), grid
    )
    efficiencies = np.ones(1 + _DRAW_COUNT)
    if needs_weights and adjusted.adjustment.played_reward is not None:
        # Within a segment the logged policy follows other columns, so it is no mix of fixed sizes. Its
        # reward is that of the mix times a common factor, which makes the total the observed one.
        indices = np.searchsorted(
            counts.cumsum(), (np.arange(_BATCH_SEGMENTS) + 0.5) * counts.sum() / _BATCH_SEGMENTS
        )
        samples = np.array([*iterate_samples(segmentation.contexts[indices])])
        mix_samples = np.einsum("sdg,sg->d", samples, policies[indices, 0])
        mix_reward = counts @ np.vecdot(segment_rewards, policies[:, 0]) / counts.sum()
        efficiencies = overall.played_reward / mix_reward * mix_samples[0] / mix_samples
    advices = _iterate_advice(
        adviser,
        recommendation,
        cast(Advice, overall),
        zip(iterate_samples(segmentation.contexts), policies, parts, strict=True),
        grid,
        efficiencies,
    )
    segments: dict[str, BaseAdvice] = dict(zip(log.segment.names, advices, strict=True))
    return SegmentAdvice(
        segments=segments,
        without_estimate={},
        confident=all(advice.confident for advice in segments.values()),
        common_size=common_size,
        common_subset=None,
        common_reward=float(rewards.max()),
        **segment_gain.as_played_fields("segment_gain"),
        auctions=overall.auctions,
        stay=present_gain.estimate < 0 or all(advice.stay for advice in segments.values()),
        **present_gain.as_present_fields(),
        present_reward=overall.present_reward,
        shares_strength=True,
    )


def _make_gain(estimate: float, error: float, baseline: float, overall: BaseAdvice) -> Gain:
    if not overall.has_intervals:
        return Gain(estimate)
    low, high = estimate - Z_SCORE_95 * error, estimate + Z_SCORE_95 * error
    return Gain(estimate, (low, high), (low / float(baseline), high / float(baseline)) if baseline else None)


def _iterate_samples(
    mode: RewardSurfaces, draws: RewardSurfaces, grid: IntArray, contexts: FloatArray
) -> Iterator[FloatArray]:
    """Yield the rewards of the sizes `grid` in each of `contexts`: the `mode` in row 0, and `draws` below."""
    for start in range(0, len(contexts), _BATCH_SEGMENTS):
        batch = contexts[start : start + _BATCH_SEGMENTS]
        yield from np.hstack([surfaces.compute_rewards(grid, batch) for surfaces in (mode, draws)])


def _iterate_advice(
    adviser: Adviser,
    recommendation: Recommendation,
    overall: Advice,
    segments: Iterable[tuple[FloatArray, FloatArray, FloatArray]],
    grid: IntArray,
    efficiencies: FloatArray,
) -> Iterator[Advice]:
    """Yield `overall` with each segment's own figures.

    Each of `segments` is its reward samples at the sizes `grid`, the shares of those sizes in the logged and
    the present policy, and a column for each size played: the size and its `sum_cells`. `efficiencies` are
    samples of a policy's reward over that of its mix of sizes.
    """
    analysis = recommendation.analysis

    @cache
    def check_size(best: int, present: int) -> tuple[tuple[str, ...], Plan]:
        coverage = adviser.check_coverage(analysis, np.array([best]), np.array([present]))
        sizes = np.union1d(coverage.test_actions, best)
        best_index, present_index = sizes.searchsorted([best, present]).tolist()
        plan = make_even_plan(
            sizes[:, None], best_index, present_index, analysis.estimate_relative_variance(best)
        )
        return (*analysis.screened.doubts, *coverage.doubts), plan

    for samples, (shares, present_shares), (sizes, auctions, wins, _, sums, squares) in segments:
        played, present = samples @ shares * efficiencies, samples @ present_shares * efficiencies
        posterior = RewardPosterior(
            grid[:, None],
            samples[0],
            samples[1:],
            played[0].item(),
            played[1:],
            present,
            overall.has_intervals,
        )
        index, present_index = int(samples[0].argmax()), int(present_shares.argmax())
        doubts, plan = check_size(best := int(grid[index]), int(grid[present_index]))
        doubts += (messages.format_not_near_best(overall.noun),) * (not posterior.is_near_best(index))
        present_gain, played_gain = posterior.compute_gains(index)
        (lower, upper), plausible = posterior.band, posterior.find_plausible_actions(index)
        yield replace(
            overall,
            confident=not doubts,
            model="hierarchical",
            plan=plan if doubts else None,
            doubts=doubts,
            contradictions=(),
            stay=bool(present_shares[index] > 0.999) or present_gain.estimate < 0,
            **present_gain.as_present_fields(),
            present_reward=posterior.present_samples[0].item(),
            present_share=present_shares[present_index].item(),
            **played_gain.as_played_fields(),
            recommended_reward=samples[0, index].item(),
            played_reward=posterior.played_reward,
            auctions=round(auctions.sum()),
            wins=round(wins.sum()),
            recommended_size=best,
            present_size=int(grid[present_index]),
            plausible_sizes=(plausible.min().item(), plausible.max().item()),
            try_next=best if doubts else None,
            competitors=math.nan,
            competitors_interval=None,
            sizes=grid,
            rewards=samples[0].copy(),
            lower=lower,
            upper=upper,
            played_sizes=sizes.astype(np.int64),
            played_counts=np.rint(auctions).astype(np.int64),
            played_rewards=sums / auctions,
            played_errors=np.sqrt(
                (squares + squares.sum() / max(auctions.sum(), 1)) / (auctions + 1) / auctions
            ),
        )
