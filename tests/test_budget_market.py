"""Spend, the fluid optimum and the regret of `CoalitionBudget-v0`, against independent computations."""

import itertools
from collections import defaultdict
from functools import cache

import gymnasium as gym
import numpy as np
import pytest
from scipy.optimize import linprog

from coalition_gym import BUDGET_ID, ENV_ID, make_budget_market
from coalition_gym.market.regime import Regime
from coalition_gym.numerics.fluid import solve_fluid

ATOMS = {"values": [0, 0.5, 1], "weights": [0.5, 0.3, 0.2]}
RIVAL_ATOMS = {"values": [0, 0.5, 1], "weights": [0.2, 0.7, 0.1]}
DISCRETE = {"values": ATOMS, "rivals": RIVAL_ATOMS, "competitors": 2, "max_size": 3}
SEGMENTS = [
    {"share": 0.5, "features": [0.0], "competitors": 2},
    {"share": 0.3, "features": [1.0], "rivals": "beta(3, 5)"},
    {"share": 0.2, "features": [1.0], "competitors": 9},
]
CYCLE = {"period": 30, "changes": [{"at": 0.4, "reserve": 0.4}], "segments": SEGMENTS, "max_size": 12}


def enumerate_outcomes(size, rival_atoms=RIVAL_ATOMS, reserve=0.0):
    """Return the probability of each (price, gain) among all values of `size` campaigns and two rivals."""
    outcomes = defaultdict(float)
    bidders = [list(zip(*atoms.values(), strict=True)) for atoms in [ATOMS] * size + [rival_atoms] * 2]
    for draw in itertools.product(*bidders):
        values, probability = [value for value, _ in draw], np.prod([weight for _, weight in draw])
        second, first = sorted(values)[-2:]
        win_probability = values[:size].count(first) / values.count(first) * (first >= reserve)
        price = max(second, reserve)
        outcomes[price, first - price] += probability * win_probability
        outcomes[0.0, 0.0] += probability * (1 - win_probability)
    return outcomes


def solve_with_linprog(rewards, prices, weights, budget):
    context_count, action_count = rewards.shape
    result = linprog(
        -(weights[:, None] * rewards).ravel(),
        [(weights[:, None] * prices).ravel()],
        [budget],
        np.kron(np.eye(context_count), np.ones(action_count)),
        np.ones(context_count),
    )
    return -result.fun, -result.ineqlin.marginals[0]


def test_uniform_values_have_the_closed_form_spend():
    sizes = np.arange(1, 2001)
    expected = sizes / (sizes + 3) * (sizes + 2) / (sizes + 4)  # The win rate times the second highest value.
    market = make_budget_market(values="uniform", competitors=3, max_size=2000)
    np.testing.assert_allclose(market.expected_spend, expected, rtol=2e-6)


@pytest.mark.parametrize("rival_atoms", [ATOMS, RIVAL_ATOMS])
@pytest.mark.parametrize("reserve", [0.0, 0.3, 0.5])
def test_spend_with_atoms_equals_an_enumeration(rival_atoms, reserve):
    market = make_budget_market(**DISCRETE | {"rivals": rival_atoms, "reserve": reserve})
    expected = [
        sum(price * probability for (price, _), probability in outcomes.items())
        for outcomes in (enumerate_outcomes(size, rival_atoms, reserve) for size in (1, 2, 3))
    ]
    np.testing.assert_allclose(market.expected_spend, expected, rtol=1e-8)


@pytest.mark.parametrize("size", [1, 7])
def test_spend_with_poisson_rivals_a_reserve_and_quality_equals_a_brute_force_auction(size):
    rng, count = np.random.default_rng(0), 200_000
    own = np.sort(np.column_stack([np.zeros(count), rng.beta(2, 5, (count, size))]), axis=1)
    rivals = rng.beta(3, 5, (count, 12)) * (np.arange(12) < rng.poisson(2, (count, 1)))
    outside = np.maximum(rivals.max(axis=1), 0.3)
    prices = rng.random(count) * np.maximum(own[:, -2], outside) * (own[:, -1] > outside)
    arguments = {"rivals": "beta(3, 5)", "competitors": "poisson(2)", "reserve": 0.3, "quality": "uniform"}
    spend = make_budget_market(**arguments).expected_spend[size - 1]
    assert spend == pytest.approx(prices.mean(), abs=4 * prices.std() / count**0.5)


@pytest.mark.parametrize(
    ("scenario", "reward", "multiplier", "sizes"),
    [
        ("tight-budget", 0.0211528, 0.352547, [[0], [1]]),
        ("half-budget", 0.0543147, 0.155287, [[3], [4]]),
        ("strong-rivals-budget", 0.0420368, 0.109951, [[7], [8]]),
        ("daily-budget", 0.0421585, 0.352547, [[0, 0, 1], [0, 1, 1]]),
    ],
)
def test_scenarios_have_their_reference_optima(scenario, reward, multiplier, sizes):
    market = make_budget_market(scenario)
    assert market.best_reward == pytest.approx(reward, abs=1e-7)
    assert market.best_multiplier == pytest.approx(multiplier, abs=1e-6)
    assert market.optimum.actions.tolist() == sizes
    assert market.best_spend == market.budget_per_auction
    even_loss = 1 - market.compute_even_reward() / market.best_reward
    assert even_loss == pytest.approx(0.37 * (scenario == "daily-budget"), abs=0.005)


@pytest.mark.parametrize("seed", range(20))
def test_the_solver_agrees_with_a_linear_program(seed):
    rng = np.random.default_rng(seed)
    rewards, prices = np.pad(rng.random((2, 6, 7)), ((0, 0), (0, 0), (1, 0)))
    if seed % 2:  # Ties, and actions without a price.
        rewards, prices = rewards.round(1), prices.round(1) * (prices > 0.3)
    weights, budget = rng.dirichlet(np.ones(6)), 0.7 * rng.random() ** 2
    optimum = solve_fluid(rewards, prices, weights, budget)
    assert optimum[:3:2] == pytest.approx(solve_with_linprog(rewards, prices, weights, budget))
    for table, expected in [(rewards, optimum.reward), (prices, optimum.spend)]:
        assert optimum.shares @ table[np.arange(6), optimum.actions] @ weights == pytest.approx(expected)
    assert optimum.spend <= budget


@pytest.mark.parametrize(
    ("observed", "groups"),
    [
        ({}, [[0, 1, 2]]),
        ({"observe_features": True}, [[0], [1, 2]]),
        ({"observe_segment": True}, [[0], [1], [2]]),
    ],
)
def test_the_optimum_uses_what_is_observed_and_the_horizon(observed, groups):
    rows, weights = [], []
    for reserve, auction_count in [(0.0, 22), (0.4, 18)]:  # One period of 30, and 10 auctions of the next.
        for group in groups:
            segments = [SEGMENTS[index] for index in group]
            part = make_budget_market(segments=segments, reserve=reserve, max_size=12)
            rows.append(np.pad([part.expected_rewards, part.expected_spend], ((0, 0), (1, 0))))
            weights.append(auction_count * sum(segment["share"] for segment in segments))
    expected, _ = solve_with_linprog(*np.moveaxis(rows, 1, 0), np.array(weights), 40 * 0.1)
    market = make_budget_market(**CYCLE, **observed, budget_per_auction=0.1)
    assert market.best_total(40) == pytest.approx(expected)


@pytest.mark.parametrize(
    "arguments",
    [{"scenario": "daily-budget"}, CYCLE | {"observe_segment": True, "budget_per_auction": 0.1}, DISCRETE],
)
@pytest.mark.parametrize("max_size", [1, 3])
def test_regret_and_realised_gain_sum_to_the_optimum(arguments, max_size):
    count, horizon, rng = 4000, 70, np.random.default_rng(0)
    envs = gym.make_vec(BUDGET_ID, count, horizon=horizon, **arguments)
    observations, totals, is_running = envs.reset(seed=0)[0], np.zeros(count), np.ones(count, bool)
    for _ in range(horizon):  # The policy depends on its history.
        sizes = rng.integers(max_size + 1, size=count) * (observations[:, 2] < 0.5)
        observations, gains, terminated, _, info = envs.step(sizes)
        totals += (gains + info["regret"]) * is_running
        is_running &= ~terminated
    assert not is_running.any()
    assert totals.mean() == pytest.approx(envs.market.best_total(horizon), abs=4 * totals.std() / count**0.5)


@pytest.mark.parametrize("budget_per_auction", [0.05, 0.1, 0.25, 0.6])
def test_the_optimum_bounds_backward_induction(budget_per_auction):
    horizon, outcomes = 100, [enumerate_outcomes(size) for size in (1, 2, 3)]

    @cache
    def compute_value(auction_count, budget):
        if not auction_count or budget <= 0:
            return 0.0
        return max(
            sum(
                probability * (gain + compute_value(auction_count - 1, budget - price))
                for (price, gain), probability in size_outcomes.items()
            )
            for size_outcomes in [{(0.0, 0.0): 1.0}, *outcomes]
        )

    market = make_budget_market(**DISCRETE, budget_per_auction=budget_per_auction)
    value, bound = compute_value(horizon, round(budget_per_auction * horizon)), market.best_total(horizon)
    assert 0.97 * bound < value <= bound + market.best_multiplier + 1e-8  # The largest price is 1.


def test_a_budget_that_never_binds_gives_the_auctions_and_regret_without_one():
    arguments = CYCLE | {"values": "beta(2, 5)", "competitors": 4, "observe_features": True, "horizon": 200}
    env, expected_env = (
        gym.make(BUDGET_ID, budget_per_auction=1e308, **arguments),
        gym.make(ENV_ID, **arguments),
    )
    env.reset(seed=3), expected_env.reset(seed=3)
    for size in np.random.default_rng(0).integers(1, 13, 200):
        observation, gain, _, _, info = env.step(size)
        expected_observation, expected_gain, _, _, expected_info = expected_env.step(size - 1)
        assert np.delete(observation, [2, 3, 4]).tolist() == expected_observation.tolist()
        assert (gain, info) == (expected_gain, expected_info)


def test_the_budget_is_in_the_unit_of_the_values():
    scaled_atoms = ATOMS | {"values": [0, 20, 40]}
    market = make_budget_market(values=scaled_atoms, budget_per_auction=8)
    expected = make_budget_market(values=ATOMS, budget_per_auction=0.2)
    assert (market.scale, market.best_reward) == (40, pytest.approx(expected.best_reward))


@pytest.mark.parametrize("budget", [0, -1, np.nan, np.inf, "0.2", [0.2]])
@pytest.mark.parametrize("scenario", ["half-budget", "random-budget"])
def test_an_invalid_budget_is_named(scenario, budget):
    with pytest.raises(ValueError, match="budget_per_auction must be a number"):
        gym.make(BUDGET_ID, scenario=scenario, budget_per_auction=budget)


@pytest.mark.parametrize(("scenario", "count"), [("random-budget", 25), ("random-budget-cycle", 2)])
def test_the_fast_quadrature_of_drawn_markets_equals_the_general_one(scenario, count):
    for market in map(make_budget_market(scenario).get_episode_market, range(count)):
        regime = market.auctions.regime
        expected = Regime(regime.values, regime.outside, regime.quality, regime.max_size).expected_spend
        np.testing.assert_allclose(regime.expected_spend, expected, rtol=1e-5, atol=1e-7)


def test_drawn_budgets_range_from_tight_to_loose():
    markets = list(map(make_budget_market("random-budget").get_episode_market, range(40)))
    fractions = [
        market.budget_per_auction / market.expected_spend[market.auctions.best_size - 1] for market in markets
    ]
    assert 0.1 <= min(fractions) < 0.2
    assert 0.8 < max(fractions) <= 1.2
    assert len({market.description for market in markets}) == 40
