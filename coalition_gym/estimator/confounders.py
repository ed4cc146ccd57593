"""What the logging policy depended on: confounders, clusters, and periods with one action.

A confounder is associated with the action, among wins and among losses alike, and with the outcome given the
action. So a column that follows from the outcome, or from the action alone, is never one. Only explored rows
test the outcome's association with an input of the policy, too weakly to exclude it, so that is assumed.
"""

import re
from collections.abc import Sequence

import numpy as np

from coalition_gym.estimator.auctions import Auctions
from coalition_gym.estimator.covariates import (
    ActionClasses,
    Association,
    AssociationTest,
    Covariate,
    combine_codes,
    draw_sample_rows,
)
from coalition_gym.estimator.evidence import compute_action_keys
from coalition_gym.numerics.compiled import FloatArray, IntArray

SIGNIFICANCE_LEVEL = 1e-4
_SIDE_LEVEL = 0.02
"""The significance level among wins alone, and among losses alone."""
_MAX_SAMPLE_ROWS, _INTERVAL_COUNT, _MAX_CONFOUNDERS = 100_000, 16, 6
_MIN_POLICY_SHARE, _MIN_EXPLORED_SHARE = 0.1, 0.8
"""For an input of the policy: the share of the action that it explains, and the share of explored cells."""
_MIN_PERIOD_ROWS, _MIN_ID_COUNT = 20, 200
_ID_NAME = re.compile(r"(?i:(^|[\W_])u*id$|user|session|cookie|visitor|^day$|date)|[a-z]I[dD]$")
_ASSIGNMENT_NAME = re.compile(
    r"(?i)(^|[\W_])(arm|variant|treat|experiment|policy|strategy|test|ab\b)|^(size|coalition|bucket|group)"
)
"""Data cannot tell a label of the action from a context that determines it. Only the name can."""


class LogSample:
    """Up to 100,000 of `auctions`, with tests of what their actions and outcomes depend on.

    Attributes:
        rows: the sampled indices.
        actions: their count vectors.
        classes: the partition of actions.
    """

    def __init__(self, auctions: Auctions) -> None:
        self.rows = draw_sample_rows(len(auctions.won), _MAX_SAMPLE_ROWS)
        actions, self._won, self._bids, self._gains, _, weights = auctions.take(self.rows)
        self.actions = actions.reshape(len(actions), -1)
        self.classes = ActionClasses.from_sample(self.actions)
        self._weights = np.ones(len(actions)) if weights is None else weights
        self._action_codes = np.unique(compute_action_keys(self.actions), return_inverse=True)[1]
        self._sizes = self.actions.sum(axis=1)
        self._outcome_tests = self._make_outcome_tests(self._action_codes)

    @property
    def has_several_actions(self) -> bool:
        """Whether the action varies."""
        return bool(self._action_codes.any())

    def encode(self, covariate: Covariate) -> IntArray:
        """Return the code of `covariate` in each sampled row."""
        return covariate.make_bins(self.rows, _INTERVAL_COUNT).encode(covariate.values[self.rows])

    def measure_outcome_association(self, covariate: Covariate) -> Association:
        """Return the strongest association of `covariate` with wins, bids or gains, given the action."""
        return _run_tests(self._outcome_tests, self.encode(covariate))

    def _make_outcome_tests(self, groups: IntArray) -> list[AssociationTest]:
        outcomes = [(self._won.astype(np.float64), np.arange(len(groups)))]
        for amounts in (self._bids, self._gains):
            if amounts is not None and len(rows := np.flatnonzero(amounts > 0)):
                outcomes.append((amounts / (amounts + np.median(amounts[rows])), rows))
        return [AssociationTest(values[:, None], groups, self._weights, rows) for values, rows in outcomes]

    def find_cluster_column(self, covariates: Sequence[Covariate]) -> Covariate | None:
        """Return the id among `covariates` with the fewest values within which the action is constant."""
        candidates = []
        for covariate in covariates:
            values = covariate.values[self.rows]
            if covariate.is_label or not (values % 1 > 0).any():
                id_count = len(np.unique(values))
                is_id = id_count >= _MIN_ID_COUNT or (_ID_NAME.search(covariate.name) and id_count > 2)
                if is_id and self.is_action_constant(values):
                    candidates.append((id_count, covariate))
        return min(candidates, key=lambda pair: pair[0], default=(0, None))[1]

    def is_action_constant(self, ids: np.ndarray) -> bool:
        """Return whether sampled rows with equal `ids` nearly always have one action, beyond chance."""
        order = np.random.default_rng(0).permutation(len(ids))
        order = order[np.argsort(ids[order], kind="stable")]
        switches = np.diff(self._action_codes[order])[ids[order[1:]] == ids[order[:-1]]] != 0
        expected_rate = 1 - np.sum((np.bincount(self._action_codes) / len(ids)) ** 2)
        return bool(expected_rate * len(switches) > 4 and switches.mean() < 0.05 * expected_rate)

    def select_confounders(
        self, covariates: Sequence[Covariate], clusters: np.ndarray | None, is_randomised: bool
    ) -> list[Covariate]:
        """Return the confounders among `covariates`, by forward selection.

        Args:
            covariates: the candidates.
            clusters: the id by which each row's action was assigned, or None.
            is_randomised: whether propensities show that no column determines the action.
        """
        rows = np.arange(len(self.rows))
        if clusters is not None:  # The actions of a cluster are one observation.
            rows = np.unique(clusters[self.rows], return_index=True)[1]
        sides = [
            side
            for side in (rows[self._won[rows]], rows[~self._won[rows]])
            if self._weights[side].sum() >= 100
        ]
        classes = self.classes.classify(self.actions)
        indicators = classes[:, None] == np.argsort(-np.bincount(classes[rows]), kind="stable")[:12]
        campaigns = [self.actions] if self.actions.shape[1] > 1 else []
        features = np.column_stack([np.log(self._sizes), indicators, *campaigns])
        strata, selected = np.zeros(len(self.rows), np.int64), list[Covariate]()
        candidates = [(covariate, self.encode(covariate)) for covariate in covariates]
        while candidates and len(selected) < _MAX_CONFOUNDERS:
            for tested_rows in (rows, *sides):
                if candidates:
                    test = AssociationTest(features, strata, self._weights, tested_rows)
                    level = SIGNIFICANCE_LEVEL if tested_rows is rows else _SIDE_LEVEL
                    candidates = [
                        (covariate, codes)
                        for covariate, codes in candidates
                        if (covariate.is_time and tested_rows is not rows) or test.run(codes).p_value < level
                    ]
            if not selected:
                candidates = [pair for pair in candidates if not self._is_copy(pair[0])]
            tests = self._outcome_tests
            if selected and candidates:
                tests = self._make_outcome_tests(combine_codes(self._action_codes, strata))
            scores = [
                self._score_confounder(covariate, _run_tests(tests, codes), is_randomised)
                or _score_policy_input(indicators[rows], strata[rows], codes[rows], self._weights[rows])
                for covariate, codes in candidates
            ]
            if not any(scores):
                break
            covariate, codes = candidates.pop(np.argmax(scores))
            selected.append(covariate)
            strata = combine_codes(strata, codes)
        return selected

    def _is_copy(self, covariate: Covariate) -> bool:
        """Whether `covariate` restates the size, the number of bids that it caused, or an amount."""
        if covariate.is_label:
            return False
        values = covariate.values[self.rows]
        is_bid_count = not (values > self._sizes).any() and not (values % 1 > 0).any()
        comparisons = [(self._sizes, 0.8 if is_bid_count else 0.999), (self._bids, 0.99)]
        if self._gains is not None:
            comparisons += [(self._gains, 0.99), (self._bids - self._gains, 0.99)]
        for other, max_correlation in comparisons:
            mask = (other > 0) & ~np.isnan(values)
            is_varied = mask.any() and np.ptp(values[mask]) > 0 and np.ptp(other[mask]) > 0
            is_correlated = is_varied and np.corrcoef(values[mask], other[mask])[0, 1] > max_correlation
            if is_correlated and len(np.unique(values[mask])) > 3:
                return True
        return False

    def _score_confounder(self, covariate: Covariate, association: Association, is_randomised: bool) -> float:
        """Return 0 unless the `association` with the outcome is significant, or cannot be tested."""
        if association.p_value < SIGNIFICANCE_LEVEL:
            return association.strength
        if covariate.is_time or is_randomised or _ASSIGNMENT_NAME.search(covariate.name):
            return 0.0
        # A number that varies within actions is tested by its slope there, even without overlap.
        is_number = not covariate.is_label and len(np.unique(covariate.values[self.rows])) > _INTERVAL_COUNT
        is_action_repeated = self._action_codes.max() < len(self.rows) / 10
        is_untestable = not (is_number and is_action_repeated) and association.testable_share < 0.9
        return 1.0 * is_untestable


def _score_policy_input(
    indicators: np.ndarray, strata: IntArray, codes: IntArray, weights: FloatArray
) -> float:
    """Return the share of the variance of the actions' `indicators` within `strata` that `codes` explain.

    The result is 0 if that is small, or if the actions were not explored under every code.
    """
    cells = combine_codes(strata, codes)
    variances, explored_share = [], 0.0
    for groups in (strata, cells):
        totals = np.bincount(groups, weights)
        counts = np.array([np.bincount(groups, weights * column) for column in indicators.T if column.any()])
        degrees_of_freedom = max(1 - np.count_nonzero(totals) / totals.sum(), 1e-9)
        variances.append(np.sum(counts * (1 - counts / np.maximum(totals, 1e-300))) / degrees_of_freedom)
        explored_share = np.average((counts > 0).mean(axis=0), weights=totals)
    share = 1 - variances[1] / (variances[0] or 1)
    return float(share) if share > _MIN_POLICY_SHARE and explored_share > _MIN_EXPLORED_SHARE else 0.0


def _run_tests(tests: Sequence[AssociationTest], codes: IntArray) -> Association:
    """Return the strongest association of `codes` in `tests`, with the testable share of the first."""
    p_values, strengths, testable_shares = zip(*(test.run(codes) for test in tests), strict=True)
    return Association(min(p_values), max(strengths), testable_shares[0])


def find_periods(actions: np.ndarray) -> np.ndarray | None:
    """Return the run of each of the chronological `actions`, if they were assigned period by period."""
    is_switch = actions[1:] != actions[:-1]
    is_switch = is_switch if actions.ndim == 1 else is_switch.any(axis=1)
    if not 0 < np.count_nonzero(is_switch) < len(actions) / _MIN_PERIOD_ROWS:
        return None
    lengths = np.diff(np.flatnonzero(is_switch), prepend=-1, append=len(is_switch))
    # Assignment auction by auction, however unequal its shares, leaves many runs of one or two rows.
    if np.count_nonzero(lengths <= 2) >= max(50, min(len(lengths) / 4, 500)):
        return None
    return np.repeat(np.arange(len(lengths), dtype=np.int32), lengths)
