"""Fitting the three reward models, and selecting the most restrictive one that no fit test rejects."""

from typing import NamedTuple, Protocol

import numpy as np
from numpy.typing import ArrayLike

from coalition_gym.estimator.competitors import CompetitorEstimate
from coalition_gym.estimator.evidence import Evidence
from coalition_gym.estimator.fit_tests import REJECTION_Z_SCORE, FitTest
from coalition_gym.estimator.groups import GroupsPosterior, IndependentGroupsModel
from coalition_gym.estimator.iid import IIDModel, IIDPosterior
from coalition_gym.estimator.nonparametric import NonparametricModel, NonparametricPosterior
from coalition_gym.estimator.subset_nonparametric import SubsetNonparametricModel
from coalition_gym.numerics.compiled import FloatArray


class RewardModel(Protocol):
    """A fitted model: a posterior over rewards per auction, in the unit of the evidence."""

    name: str
    """"like-bidders", "groups" or "free"."""
    conflicts: tuple[FitTest, ...]
    """The results of its fit tests."""

    @property
    def converged(self) -> bool:
        """Whether Newton's method converged. A fit that does not also logs a warning."""

    def rewards(self, actions: ArrayLike) -> FloatArray:
        """Estimate rewards.

        Args:
            actions: sizes, or rows with a count for each group.

        Returns:
            The reward of each action.
        """

    def draws(
        self, actions: ArrayLike, count: int, rng: np.random.Generator, spread: float = 1.0
    ) -> FloatArray:
        """Sample rewards from the posterior.

        Args:
            actions: sizes, or rows with a count for each group.
            count: the number of draws.
            rng: the source of randomness.
            spread: a factor on the posterior's standard deviations.

        Returns:
            A row for each draw, with a column for each action.
        """

    def fit_spend(self, evidence: Evidence) -> RewardModel:
        """Model the price paid per auction.

        Args:
            evidence: the auctions to which this model was fitted.

        Returns:
            A model whose rewards are that spend. From generators in equal states, it and this model draw
            the same markets.
        """


def get_worst_fit_test(model: RewardModel) -> FitTest:
    """Return the fit test of `model` with the largest z-score, or one of kind "none" if it has no test."""
    return max(model.conflicts, key=lambda test: test.z_score, default=FitTest("none", 0.0))


class FittedModels(NamedTuple):
    """The three posteriors, most restrictive first; None where the evidence lacks the data for one.

    Attributes:
        like: i.i.d. bidders. It needs winning bids and a single group.
        groups: independent groups. It needs winning bids.
        free: nonparametric. It needs gains.
    """

    like: IIDPosterior | None
    groups: GroupsPosterior | None
    free: NonparametricPosterior | None

    @property
    def selected_model(self) -> RewardModel | None:
        """The first model that no fit test rejects, if any."""
        return next(
            (model for model in self if model and get_worst_fit_test(model).z_score < REJECTION_Z_SCORE), None
        )


def fit_tiers(evidence: Evidence, max_size: int, competitors: float | None = None) -> FittedModels:
    """Fit every reward model that the evidence has the data for.

    Args:
        evidence: auctions of sizes (one group), subsets (a 0 or 1 for each of several groups) or other count
            vectors. No action may be empty.
        max_size: N, the largest size whose reward will be estimated. Subsets do not use it.
        competitors: p for the model of i.i.d. bidders; None estimates it.

    Returns:
        The three posteriors.
    """
    return fit_bidder_models(evidence, competitors)._replace(free=fit_free_model(evidence, max_size))


def fit_bidder_models(evidence: Evidence, competitors: float | None = None) -> FittedModels:
    """Return the result of `fit_tiers` for `evidence` and `competitors`, without the nonparametric model."""
    if not (evidence.wins.any() and evidence.sample.size):
        return FittedModels(None, None, None)
    estimate = estimate_prior_competitors(evidence)
    groups = IndependentGroupsModel(estimate.competitors).fit(evidence)
    iid_model = IIDModel(CompetitorEstimate(competitors, 0.0) if competitors else estimate)
    return FittedModels(iid_model.fit(evidence, groups) if evidence.groups == 1 else None, groups, None)


def fit_free_model(evidence: Evidence, max_size: int) -> NonparametricPosterior | None:
    """Return the nonparametric posterior of `evidence` up to `max_size`, or None if no win has a price."""
    if not evidence.priced_wins.any():
        return None
    if evidence.groups > 1 and evidence.sample.size and evidence.actions.max() == 1:
        return SubsetNonparametricModel().fit(evidence)
    return NonparametricModel(estimate_prior_competitors(evidence).competitors, max_size).fit(evidence)


def estimate_prior_competitors(evidence: Evidence) -> CompetitorEstimate:
    """Return the p on which priors are centred: that of `evidence`, with its mean size as the guess."""
    return evidence.estimate_competitors(float(evidence.sizes @ evidence.auctions / evidence.auctions.sum()))


def fit(evidence: Evidence, max_size: int, competitors: float | None = None) -> RewardModel | None:
    """Fit the reward models and select one.

    Args:
        evidence: the auctions, as for `fit_tiers`.
        max_size: N, the largest size whose reward will be estimated.
        competitors: p for the model of i.i.d. bidders; None estimates it.

    Returns:
        The most restrictive model that no fit test rejects, or None if there is none.

    >>> rng = np.random.default_rng(0)
    >>> values = np.sort(rng.random((5000, 6)))  # Two campaigns and four rivals, all i.i.d.
    >>> evidence = Evidence()
    >>> evidence.add([2] * 5000, rng.random(5000) < 2 / 6, values[:, -1], values[:, -1] - values[:, -2])
    >>> fit(evidence, max_size=10).name
    'like-bidders'
    """
    return fit_tiers(evidence, max_size, competitors).selected_model
