"""Paced Greedy (ours): Guarded Greedy under a budget. It has no proved regret bound."""

import math
from collections.abc import Callable, Iterator, Mapping
from functools import cache, partial
from typing import ClassVar, override

import numpy as np

from coalition_agents._budget import compute_spend_rate
from coalition_agents._budget_greedy import PACING, BudgetGreedy
from coalition_agents._context_learner import OUTCOME_WIDTH, Plan, get_candidates
from coalition_agents._guarded_state import HEADER
from coalition_agents._pacing import (
    MULTIPLIERS,
    OutcomeDraws,
    PacedContextLearner,
    PacedSegmentLearner,
    get_multiplier,
    solve_multiplier,
)
from coalition_gym.estimator.hierarchical_evidence import PHASE_BINS, compute_context_keys
from coalition_gym.numerics.compiled import FloatArray, IntArray
from coalition_gym.numerics.saved import stable_type
from coalition_gym.numerics.streams import GOLDEN_STEP

_SAMPLE_SIZE = 512
"""The number of contexts that represent the traffic, and that are planned at once."""
_CATCH_UP_FACTOR = 3.0
"""The factor on the lowest multiplier while making up for earlier underspending of a budget that may bind."""

type _Planner = Callable[[OutcomeDraws, float], tuple[FloatArray, FloatArray]]


@stable_type("paced-greedy", version=1)
class PacedGreedy(BudgetGreedy):
    """Guarded Greedy's models and planner on gain − λ spend, with λ solved from the budget left.

    One multiplier λ serves every context. It makes the expected spend of the remaining auctions equal the
    budget left, and accounts for the phases that remain of an observed cycle. λ may be slightly negative,
    within its standard error, so a budget that may bind is spent in full. The agent reads the fractions of
    the budget and time left from observations, so a reset needs no call; `set_budget` changes the amount.

    Args:
        max_size, competitors, seed, tuning, scale: as for `GuardedGreedy`.
        observed_segments, observed_features, observe_phase: as for `GuardedGreedy`.
        budget_per_auction: the mean spend allowed for one auction, in the unit of the rewards.
        horizon: the number of auctions that one budget covers.

    >>> agent = PacedGreedy(max_size=100, seed=0, budget_per_auction=0.2, horizon=10_000)
    >>> agent.multiplier
    0.0
    """

    default_tuning: ClassVar[Mapping[str, float]] = {"refresh": 0.6}  # More fits did not lower the regret.
    _learner_type = PacedSegmentLearner
    _context_learner_type = PacedContextLearner
    saved = ("_multiplier_index", "_is_solved", "_traffic", "_auction_count", "_phase_steps", "_last_phase")
    _multiplier_index, _is_solved = 0.0, False
    _traffic: FloatArray | None = None
    """An evenly spread sample of all auctions: rows of a priority and a context."""
    _auction_count, _phase_steps, _last_phase = 0, 0.0, math.nan

    @property
    def multiplier(self) -> float:
        """λ of the latest plan: the estimated gain from one more unit of budget; infinite if none is left."""
        return float(np.interp(self._multiplier_index, range(len(MULTIPLIERS)), MULTIPLIERS, right=math.inf))

    @override
    def _update_schedule(self, clear: bool) -> None:
        super()._update_schedule(clear)
        self._is_solved &= not clear

    @override
    def _record_auctions(self, rows: FloatArray) -> None:
        contexts, start = rows[:, OUTCOME_WIDTH:], self._auction_count
        self._auction_count += len(rows)
        if self._context_learner is None:
            return
        sample: FloatArray = np.column_stack(
            [np.arange(start, self._auction_count) * GOLDEN_STEP % 1, contexts]
        )
        if self._traffic is not None:
            sample = np.vstack([self._traffic, sample])
        self._traffic = sample[np.argsort(sample[:, 0])[:_SAMPLE_SIZE]]
        if self._observe_phase:
            self._phase_steps += float(
                np.nansum(np.diff(contexts[:, -1], prepend=self._last_phase) % PHASE_BINS)
            )
            self._last_phase = float(contexts[-1, -1])

    def _forecast_traffic(self) -> tuple[FloatArray, FloatArray]:
        """Return distinct contexts, and the expected share of each in the auctions left."""
        if self._traffic is None:
            return self._current_context, np.ones(1)
        contexts = self._traffic[:, 1:]
        weights = np.ones(len(contexts))
        if self._phase_steps:
            header, fields, bins = HEADER(self.state), PACING(self.state), contexts[:, -1].astype(int)
            sine, cosine = header.inputs[int(header.first_input + header.width) - 1 :][:2]
            start = math.atan2(sine, cosine) * PHASE_BINS / math.tau
            stop = start + fields.time_left * fields.horizon * self._phase_steps / self._auction_count
            cycles, offsets = np.divmod(np.array([[start], [stop]]) - bins, PHASE_BINS)
            visits = np.diff(cycles + np.minimum(offsets, 1), axis=0)[0]
            weights = (visits + 1e-9) / np.bincount(bins)[bins]
        _, rows, indices = np.unique(compute_context_keys(contexts), return_index=True, return_inverse=True)
        return contexts[rows], np.bincount(indices, weights) / weights.sum()

    def _list_draws(self, contexts: FloatArray) -> list[tuple[IntArray, OutcomeDraws]]:
        """Return the items of `PacedContextLearner.iterate_draws`, with or without a context."""
        if isinstance(self._context_learner, PacedContextLearner):
            return list(self._context_learner.iterate_draws(contexts))
        assert isinstance(self.learners[0], PacedSegmentLearner)
        return [(np.arange(len(contexts)), self.learners[0].draws)]

    def _solve_multiplier(self, plan_draws: _Planner) -> float:
        """Return the index of the multiplier that spends the budget left, if that may bind."""
        fields, (traffic, weights) = PACING(self.state), self._forecast_traffic()
        if not (rate := compute_spend_rate.py_func(fields)):  # type: ignore[attr-defined]
            return len(MULTIPLIERS)
        groups = [(weights[rows], draws) for rows, draws in self._list_draws(traffic)]

        @cache
        def compute_spend(multiplier: float) -> float:
            return sum((shares * plan_draws(draws, multiplier)[1]).sum() for shares, draws in groups)

        if index := solve_multiplier(compute_spend, rate, self._multiplier_index):
            return index
        min_multiplier = math.fsum(
            (shares * draws.estimate_min_multiplier()).sum() for shares, draws in groups
        )
        if fields.budget_per_auction < min(rate, compute_spend(min_multiplier)):
            min_multiplier *= _CATCH_UP_FACTOR
        return solve_multiplier(compute_spend, rate, self._multiplier_index, min_multiplier)

    @override
    def _iterate_plans(self, contexts: FloatArray) -> Iterator[Plan]:
        sizes, probe_mask = get_candidates(self.max_size)
        sizes, probe_mask = np.append(sizes, 0), np.append(probe_mask, False)
        rate = PACING(self.state).budget_per_auction
        plan_draws = partial(
            OutcomeDraws.plan_lagrangian, rate=rate, probe_mask=probe_mask, tuning=self.tuning
        )
        if not self._is_solved:
            self._multiplier_index, self._is_solved = float(self._solve_multiplier(plan_draws)), True
        lower, fraction = math.floor(self._multiplier_index), self._multiplier_index % 1
        for start in range(0, len(contexts), _SAMPLE_SIZE):
            chunk = contexts[start : start + _SAMPLE_SIZE]
            plans = np.zeros((len(chunk), len(sizes)))
            for rows, draws in self._list_draws(chunk):
                for index, weight in zip(
                    range(lower, len(MULTIPLIERS)), (1 - fraction, fraction), strict=False
                ):
                    plans[rows] += weight and weight * plan_draws(draws, get_multiplier(index))[0]
            plans[:, -1] += 1 - plans.sum(axis=1)  # The share of the index after the last multiplier.
            yield from ((sizes[shares > 1e-12], shares[shares > 1e-12]) for shares in plans)
