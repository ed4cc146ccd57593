"""Plans under a budget: Guarded Greedy's learners with draws of the spend, and the multiplier's solution."""

import bisect
import copy
import math
from collections.abc import Callable, Iterator
from functools import cache
from typing import NamedTuple, override

import numpy as np

from coalition_agents._context_learner import OUTCOME_WIDTH, ContextLearner, get_candidates
from coalition_agents._planning import (
    DRAW_COUNT,
    GuardedGreedyConfig,
    Mask,
    ModelDraws,
    draw_models,
    list_candidate_sizes,
    plan_draws,
)
from coalition_agents._segment_learner import SegmentLearner
from coalition_gym.estimator.evidence import Evidence
from coalition_gym.estimator.hierarchical import HierarchicalModel, RewardSurfaces, VarianceComponents
from coalition_gym.estimator.hierarchical_evidence import ContextEvidence
from coalition_gym.estimator.models import FittedModels
from coalition_gym.numerics.compiled import FloatArray, IntArray
from coalition_gym.numerics.saved import stable_type
from coalition_gym.numerics.threads import limit_blas_threads

MULTIPLIERS = np.append(0.0, np.geomspace(1e-3, 1e4, 400))
"""The grid of λ, in gain per unit of spend. A plan mixes those of two neighbours, which differ by 4%."""
_LOOSE_Z_SCORE, _MAX_ELASTICITY = 2.0, 0.15
"""A budget counts as loose if spending it needs a multiplier this many standard errors below 0, or if its
last 1% is estimated to lower the gain by this many percent."""


@stable_type("outcome-draws", version=1)
class OutcomeDraws(NamedTuple):
    """Joint draws of the gain and the spend per auction. The last candidate is the skip."""

    gains: ModelDraws
    spends: ModelDraws

    @classmethod
    def from_sizes(cls, gains: ModelDraws, spends: ModelDraws) -> OutcomeDraws:
        """Return the draws `gains` and `spends` of the candidate sizes, with the skip appended."""

        def append_skip(values: FloatArray) -> FloatArray:
            return np.concatenate([values, np.zeros((*values.shape[:-1], 1))], axis=-1)

        return cls(
            *(
                part._replace(narrow=append_skip(part.narrow), wide=append_skip(part.wide))
                for part in (gains, spends)
            )
        )

    def estimate_min_multiplier(self) -> FloatArray:
        """Return the lowest multiplier, at most 0, at which the draws allow that a budget binds.

        The true multiplier of a budget is the gain from one more unit of spend. Its standard error at the
        best size combines the spread of the draws, wide ones where there are any, with the relative error of
        the mean gain, since the i.i.d. model has no draws.
        """
        shares, wide_count = self.gains.shares, len(self.gains.wide)
        best_indices = (shares @ self.gains.narrow[..., :-1]).argmax(axis=-1)[..., None, None]
        columns = np.minimum(best_indices + np.arange(2), self.gains.narrow.shape[-1] - 2)
        gains, spends = (np.take_along_axis(part.narrow, columns, axis=-1) for part in self)
        mean_gains, mean_spends = shares @ gains, shares @ spends
        if wide_count:
            gains[-wide_count:] = self.gains.wide[:, columns[0]]
        slopes = np.diff(gains)[..., 0] / np.maximum(np.diff(mean_spends), 1e-100)
        variances = (slopes - (slopes @ shares)[..., None]) ** 2 @ shares
        ratios = mean_gains[..., 0] / np.maximum(mean_spends[..., 0], 1e-100)
        errors = np.hypot(np.sqrt(variances), self.gains.error * ratios)
        return -np.minimum(_LOOSE_Z_SCORE * errors, _MAX_ELASTICITY * ratios)

    def plan_lagrangian(
        self, multiplier: float, rate: float, probe_mask: Mask, tuning: GuardedGreedyConfig
    ) -> tuple[FloatArray, FloatArray]:
        """Return the candidates' probabilities for gain − `multiplier` (spend − `rate`), and the mean spend.

        At the optimum that objective equals the gain per auction, so the planner's relative costs hold.
        """
        gains, spends = self
        objective = gains._replace(
            narrow=gains.narrow - multiplier * (spends.narrow - rate),
            wide=gains.wide - multiplier * (spends.wide - rate),
        )
        mean_spends = spends.shares @ spends.narrow
        # Exploration gets its share of the spend, not of the auctions.
        probabilities = plan_draws(objective, probe_mask, tuning, rate / np.maximum(mean_spends, rate))
        return probabilities, np.vecdot(probabilities, mean_spends)


@stable_type("paced-segment-learner", version=1)
class PacedSegmentLearner(SegmentLearner):
    """Stores the `draws` of each fit, from which a plan follows for any multiplier."""

    saved = ("draws",)
    draws: OutcomeDraws

    @override
    def _draw_models(
        self,
        evidence: Evidence,
        models: FittedModels,
        weights: FloatArray,
        candidates: np.ndarray,
        rng: np.random.Generator,
    ) -> ModelDraws:
        spend_models = FittedModels._make(model and model.fit_spend(evidence) for model in models)
        spends = draw_models(evidence, spend_models, weights, candidates, self.tuning, copy.deepcopy(rng))
        gains = super()._draw_models(evidence, models, weights, candidates, rng)
        self.draws = OutcomeDraws.from_sizes(gains, spends)
        return gains

    @override
    def _plan_around(self, size: int) -> None:
        super()._plan_around(size)  # Nothing has been spent. Each size of that plan gets one draw's vote.
        votes = 1.0 * (self.sizes[:, None] == list_candidate_sizes(self.max_size))
        gains = ModelDraws(votes, self.shares, votes[:0], 0.0, 1e-9, 1)
        self.draws = OutcomeDraws.from_sizes(gains, gains._replace(narrow=0 * votes))


@stable_type("paced-context-learner", version=1)
class PacedContextLearner(ContextLearner):
    """Fits a second hierarchical model, of the price of a win, whenever that of the gain is fitted."""

    saved = ("_prices", "_price_draws", "_price_variances")
    _prices: ContextEvidence | None = None
    _price_draws: RewardSurfaces | None = None
    _price_variances: VarianceComponents | None = None

    @override
    def add_rows(
        self, rows: FloatArray, rng: np.random.Generator, is_off_policy: bool = False
    ) -> FloatArray | None:
        self._add_prices(rows)
        return super().add_rows(rows, rng, is_off_policy)

    @override
    def add_weighted_rows(self, rows: FloatArray, weights: FloatArray, rng: np.random.Generator) -> None:
        self._add_prices(rows, weights)
        super().add_weighted_rows(rows, weights, rng)

    def _add_prices(self, rows: FloatArray, weights: FloatArray | None = None) -> None:
        sizes, bids, gains = rows.T[:OUTCOME_WIDTH]
        self._prices = self._prices or ContextEvidence(self._evidence.kinds)
        self._prices.add_rows(rows[:, OUTCOME_WIDTH:], sizes, bids >= 0, np.maximum(bids - gains, 0), weights)

    @override
    def update_plans(
        self, rng: np.random.Generator, check: bool = False, is_off_policy: bool = False
    ) -> None:
        since, draws = self.since, self._draws
        super().update_plans(rng, check, is_off_policy)
        if self.since > since:
            self._prices = None
            self._add_prices(self._recent_rows)
        if self._draws is not draws and self._prices and len(self._prices.keys):
            with limit_blas_threads():
                posterior = HierarchicalModel(False, self._price_variances, self._policy).fit(self._prices)
                self._price_draws = posterior.draw_surfaces(
                    DRAW_COUNT, rng, self.learners[0].tuning.free_spread
                )
            self._price_variances = posterior.variances

    def iterate_draws(self, contexts: FloatArray) -> Iterator[tuple[IntArray, OutcomeDraws]]:
        """Yield the indices of some of `contexts`, and draws for each of them or for all alike."""
        indices = self._find_planning_learners(contexts)
        for index in np.unique(indices):
            rows, learner = np.flatnonzero(indices == index), self.learners[max(index, 0)]
            assert isinstance(learner, PacedSegmentLearner)
            if index >= 0 or not (self._draws and self._price_draws):
                yield rows, learner.draws
                continue
            sizes = get_candidates(learner.max_size)[0]
            with limit_blas_threads():
                win_rates, gains = self._draws.predict_outcomes(sizes, contexts[rows])
                prices = self._price_draws.predict_outcomes(sizes, contexts[rows])[1]
            draws = self._make_model_draws(win_rates * gains)
            yield rows, OutcomeDraws.from_sizes(draws, draws._replace(narrow=win_rates * prices))


def get_multiplier(index: int) -> float:
    """Return the entry `index` of `MULTIPLIERS`, which negative indices mirror to negative multipliers."""
    return math.copysign(MULTIPLIERS[abs(index)], index)


def solve_multiplier(
    compute_spend: Callable[[float], float], rate: float, guess: float, min_multiplier: float = 0.0
) -> float:
    """Return the fractional index of the multiplier at which the interpolated `compute_spend` equals `rate`.

    The result is 0 if even `min_multiplier`, which is at most 0, spends less. At the index after the last
    one, every auction is skipped. The search doubles its step from the index `guess`, so it takes few
    evaluations near it.
    """
    last, min_index = len(MULTIPLIERS), -int(MULTIPLIERS[:-1].searchsorted(-min_multiplier))
    get_spend = cache(lambda index: compute_spend(get_multiplier(index)) if index < last else 0.0)
    lower, step = min(max(math.floor(guess or min_index), min_index), last - 1), 1
    upper = lower + 1
    while lower > min_index and get_spend(lower) <= rate:
        lower, upper, step = max(lower - step, min_index), lower, 2 * step
    if get_spend(lower) <= rate:
        return 0.0
    while get_spend(upper) > rate:
        lower, upper, step = upper, min(upper + step, last), 2 * step
    upper = lower + bisect.bisect_left(range(lower, upper), True, key=lambda index: get_spend(index) <= rate)
    return upper - (rate - get_spend(upper)) / (get_spend(upper - 1) - get_spend(upper))
