"""Paced Greedy and the baselines of `CoalitionBudget-v0`."""

import copy
import pickle
from functools import partial

import gymnasium as gym
import numpy as np
import pytest
from scipy.optimize import linprog

from coalition_agents import DualOSUB, PacedGreedy, PrimalDualBwK, Throttled, UCBBwK
from coalition_agents._pacing import MULTIPLIERS, solve_multiplier
from coalition_agents._planning import list_candidate_sizes
from coalition_gym import evaluate, load_agent, make_agent
from coalition_gym.agent.interface import BUDGET_ID
from coalition_gym.estimator import fit_tiers
from coalition_gym.evaluation.rollout import run_env_loop, run_episode
from coalition_gym.problems.budget.scenarios import make_budget_market
from reference_budget_agents import REFERENCES
from test_reward_models import make_evidence, simulate_auctions

AGENTS = [PacedGreedy, Throttled, UCBBwK, PrimalDualBwK, DualOSUB]
SEGMENTS = [{"share": 0.5, "rivals": "beta(3, 5)", "competitors": 8}, {"share": 0.5, "rivals": "beta(1, 5)"}]
make_env = partial(gym.make, BUDGET_ID)


def run_steps(agent, env, observation, step_count):
    """Return the actions, observations and rewards of up to `step_count` auctions."""
    rows, terminated = [], False
    while len(rows) < step_count and not terminated:
        action = agent.act(observation)
        observation, reward, terminated, _, _ = env.step(action)
        agent.update(action, observation, reward)
        rows.append((action, observation, reward))
    return tuple(map(np.array, zip(*rows, strict=True)))


def run_fused(agent, env, seed=0):
    """Return the fraction of the fluid optimum that `agent` loses in an episode of `env`."""
    market, horizon = env.unwrapped.market, env.unwrapped.horizon
    return run_episode(agent, market, seed, horizon).regret[-1] / market.best_total(horizon)


@pytest.mark.parametrize(
    ("market", "model_names"),
    [
        ({}, "like groups free"),
        ({"reserve": 0.5, "p": 2}, "groups free"),
        ({"log_quality_std": 0.5}, "free"),
    ],
)
def test_spend_models_match_brute_force_auctions(market, model_names):
    evidence, sizes, rng = make_evidence(0, 20_000, **market), [2, 5, 20], np.random.default_rng(1)
    auctions = (simulate_auctions(size, 60_000, rng, **market) for size in sizes)
    expected = [np.mean(bids - gains) for _, _, bids, gains in auctions]
    models = fit_tiers(evidence, 40)
    for name in model_names.split():
        spend_model = getattr(models, name).fit_spend(evidence)
        assert spend_model.rewards(sizes) == pytest.approx(expected, rel=0.05), name
        assert spend_model.draws(sizes, 50, rng).mean(axis=0) == pytest.approx(expected, rel=0.05), name


def test_equal_generators_draw_gain_and_spend_of_the_same_market():
    evidence = make_evidence(0, 300)
    for model in fit_tiers(evidence, 40)[1:]:
        gains, spends = (
            part.draws([2], 400, np.random.default_rng(0))[:, 0]
            for part in (model, model.fit_spend(evidence))
        )
        assert np.corrcoef(gains, spends)[0, 1] > 0.3  # Both rise with the drawn win probability.


@pytest.mark.parametrize("guess", [0, 17.5, 200, len(MULTIPLIERS)])
def test_multiplier_is_found_from_any_guess(guess):
    solve = partial(solve_multiplier, lambda multiplier: 1 / (1 + multiplier), guess=guess)
    assert np.interp(solve(0.25), range(len(MULTIPLIERS)), MULTIPLIERS) == pytest.approx(3, rel=1e-3)
    assert solve(1.5) == 0
    index = solve_multiplier(lambda multiplier: np.exp(-multiplier), 2.0, guess, -3.0)
    assert np.interp(-index, range(len(MULTIPLIERS)), MULTIPLIERS) == pytest.approx(np.log(2), rel=1e-3)
    assert solve_multiplier(lambda multiplier: np.exp(-multiplier), 2.0, guess, -0.5) == 0
    assert solve(0.25 / (1 + MULTIPLIERS[-1])) == pytest.approx(len(MULTIPLIERS) - 0.25)


@pytest.mark.parametrize("scenario", ["tight-budget", "strong-rivals-budget"])
def test_paced_greedy_spends_the_budget_near_the_optimum(scenario):
    env = make_env(scenario=scenario, horizon=20_000)
    agent = PacedGreedy.for_env(env, seed=0)
    assert run_fused(agent, env) < 0.015
    assert max(agent.get_outcome_state()[1:]) < 0.01


@pytest.mark.parametrize("seed", [0, 1])
def test_paced_greedy_spends_99_percent_of_a_budget_that_barely_binds(seed):
    market = make_budget_market(quality="lognormal(0.5)", budget_per_auction=1e9)
    budget = 0.97 * market.best_spend * market.scale
    env = make_env(quality="lognormal(0.5)", budget_per_auction=budget, horizon=5000)
    assert env.unwrapped.market.best_multiplier > 0
    run_fused(agent := PacedGreedy.for_env(env, seed=seed), env, seed)
    assert max(agent.get_outcome_state()[1:]) < 0.01


def test_paced_greedy_spends_99_percent_where_it_underestimates_the_best_size():
    env = make_env(scenario="random-budget", horizon=100_000)
    env.reset(seed=16)  # The budget is 99% of the best spend without one.
    assert env.unwrapped.market.best_multiplier > 0
    run_fused(agent := PacedGreedy.for_env(env, seed=16), env, 16)
    assert max(agent.get_outcome_state()[1:]) < 0.01


def test_paced_greedy_spends_a_budget_that_may_bind_and_leaves_a_loose_one():
    env = make_env(quality="lognormal(0.5)", budget_per_auction=1e9, horizon=1000)
    agent = PacedGreedy.for_env(env, seed=0)
    run_fused(agent, env)  # Quality makes the best size slow to learn.
    spends = agent.learners[0].draws.spends
    sizes, mean_spends = list_candidate_sizes(100), spends.shares @ spends.narrow[:, :-1]

    def estimate_spend(budget):
        agent.set_budget(budget)
        return np.interp(agent.act_many(5000), sizes, mean_spends).mean()

    best_spend = estimate_spend(1e9)
    assert estimate_spend(1.03 * best_spend) == pytest.approx(1.03 * best_spend, rel=0.005)
    assert estimate_spend(1.5 * best_spend) == pytest.approx(best_spend, rel=0.005)


def test_a_budget_that_never_binds_has_no_multiplier():
    env = make_env(budget_per_auction=5.0, horizon=5000)
    agent = PacedGreedy.for_env(env, seed=0)
    assert run_fused(agent, env) < 0.02
    assert agent.multiplier == 0


def test_one_multiplier_moves_spend_to_the_cheaper_segment():
    env = make_env(segments=SEGMENTS, observe_segment=True, budget_per_auction=0.05, horizon=6000)
    agent = PacedGreedy.for_env(env, seed=0)
    observation = run_steps(agent, env, env.reset(seed=0)[0], 3000)[1][-1]
    assert agent.multiplier == pytest.approx(env.unwrapped.market.best_multiplier, rel=0.3)
    observations = np.tile(observation, (1000, 1))
    observations[:, -2:] = np.eye(2).repeat(500, axis=0)
    entry_shares = (agent.act_many(1000, observations) > 0).reshape(2, -1).mean(axis=1)
    assert entry_shares[0] < 0.1 < 0.5 < entry_shares[1]


def test_paced_greedy_learns_to_save_each_day_for_the_cheap_phase():
    env = make_env(scenario="daily-budget", period=2400, observe_phase=True, horizon=2400)
    agent, market = PacedGreedy.for_env(env, seed=0), env.unwrapped.market
    losses = [run_fused(agent, env, seed) for seed in range(5)]
    assert np.mean(losses[2:]) < (1 - market.compute_even_reward() / market.best_reward) / 3


@pytest.mark.parametrize("agent_class", [PacedGreedy, Throttled, UCBBwK, DualOSUB])
def test_each_day_takes_a_new_budget(agent_class):
    agent = agent_class(100, seed=0, budget_per_auction=1.0, horizon=10)
    for seed, (budget, horizon) in enumerate([(0.2, 4000), (0.05, 6000)]):
        agent.set_budget(budget, horizon)
        run_fused(agent, make_env(budget_per_auction=budget, horizon=horizon), seed)
        assert max(agent.get_outcome_state()[1:]) < 0.05


@pytest.mark.parametrize("agent_class", AGENTS)
def test_a_spent_budget_skips_every_auction(agent_class):
    agent = agent_class(10, seed=0, budget_per_auction=0.1, horizon=100)
    agent.update(3, np.float32([1, 0.5, 0.25, 0, 0.5]), 0.25)
    assert agent.act() == 0
    assert not agent.act_many(50).any()


@pytest.mark.parametrize("agent_class", AGENTS)
@pytest.mark.parametrize(
    ("name", "value"), [("budget_per_auction", 0), ("budget_per_auction", np.inf), ("horizon", 0)]
)
def test_an_invalid_budget_is_named_and_changes_nothing(agent_class, name, value):
    arguments = {"budget_per_auction": 0.1, "horizon": 100}
    agent = agent_class(10, **arguments)
    state = agent.state.tobytes()
    with pytest.raises(ValueError, match=name):
        agent.set_budget(**{"budget_per_auction": 0.3, "horizon": 7, name: value})
    assert agent.state.tobytes() == state


@pytest.mark.parametrize("agent_class", AGENTS)
def test_the_fused_rollout_equals_the_plain_loop(agent_class):
    env = make_env(max_size=20, horizon=600)
    fused = run_episode(agent_class.for_env(env, seed=0), env.unwrapped.market, 3, 600)
    assert run_env_loop(agent_class.for_env(env, seed=0), env, 3, 600).regret == pytest.approx(fused.regret)


@pytest.mark.parametrize(
    ("agent_class", "market"),
    [*((agent_class, {}) for agent_class in AGENTS), (PacedGreedy, {"period": 100, "observe_phase": True})],
)
def test_a_stored_agent_continues_identically(agent_class, market, tmp_path):
    env = make_env(max_size=20, horizon=400, **market)
    agent = agent_class.for_env(env, seed=0)
    observation = run_steps(agent, env, env.reset(seed=0)[0], 200)[1][-1]
    agent.save(tmp_path / "agent.json")
    assert "coalition_" not in (tmp_path / "agent.json").read_text()
    agents = load_agent(tmp_path / "agent.json"), pickle.loads(pickle.dumps(agent)), agent
    loaded, unpickled, expected = (run_steps(one, copy.deepcopy(env), observation, 100)[0] for one in agents)
    assert loaded.tolist() == unpickled.tolist() == expected.tolist()


@pytest.mark.parametrize("context", [None, {"device": "tv"}])
def test_paced_greedy_paces_in_batches(context):
    env = make_env(horizon=10_000)
    agent, observation = PacedGreedy.for_env(env, seed=0), env.reset(seed=0)[0]
    regret, terminated = 0.0, False
    while not terminated:
        rows = []
        for action in agent.act_many(100, context=context):
            observation, reward, terminated, _, info = env.step(action)
            rows.append((action, observation, reward))
            regret += info["regret"]
            if terminated:
                break
        agent.update_many(*map(np.array, zip(*rows, strict=True)), context=context)
    assert max(observation[3:5]) < 0.01
    assert regret < 0.03 * env.unwrapped.market.best_total(10_000)


def test_a_log_in_another_unit_teaches_the_multiplier_and_spends_nothing(tmp_path):
    rng = np.random.default_rng(0)
    sizes, won, bids, gains = np.hstack([simulate_auctions(size, 2000, rng) for size in (2, 10)])
    rows = rng.permutation(np.column_stack([sizes, won, 100 * bids, 100 * gains]))
    np.savetxt(tmp_path / "log.csv", rows, "%g", ",", header="size,won,winning_bid,gain", comments="")
    agent = PacedGreedy(100, seed=0, budget_per_auction=21.0, horizon=1000, scale=100)
    assert agent.warm_start(tmp_path / "log.csv").get_outcome_state()[1:].tolist() == [1, 1]
    assert np.isin(agent.act_many(1000), [3, 4]).mean() > 0.9
    assert agent.multiplier == pytest.approx(0.155287, rel=0.2)
    agent.max_size = 2
    assert np.median(agent.act_many(100)) == 2


@pytest.mark.parametrize("scenario", ["tight-budget", "half-budget"])
@pytest.mark.parametrize(
    ("agent_class", "name"), [(PrimalDualBwK, "primal-dual-bwk"), (DualOSUB, "dual-osub")]
)
def test_a_deterministic_baseline_plays_as_its_numpy_version(agent_class, name, scenario):
    env, arguments = (
        make_env(scenario=scenario, horizon=3000),
        {"arm_count": 9, "exploration": 0.02, "step": 0.7},
    )
    reference = REFERENCES[name](100, 0, env.unwrapped.market.budget_per_auction, 3000, **arguments)
    actual, expected = (
        run_steps(agent, env, env.reset(seed=0)[0], 3000)[0]
        for agent in (agent_class.for_env(env, **arguments), reference)
    )
    assert actual.tolist() == expected.tolist()


@pytest.mark.parametrize("budget", [0.03, 0.2, 0.9])
def test_ucb_bwk_samples_from_the_linear_programme(budget):
    env, arguments = make_env(budget_per_auction=budget, horizon=3000), {"arm_count": 9, "exploration": 0.02}
    agent, reference = (
        UCBBwK.for_env(env, seed=0, **arguments),
        REFERENCES["ucb-bwk"](100, 0, budget, 3000, **arguments),
    )
    observation = env.reset(seed=0)[0]
    for _ in range(5):
        for action, observation, reward in zip(*run_steps(agent, env, observation, 400), strict=True):  # noqa: B020
            reference.update(action, observation, reward)
        gains, prices = reference.compute_bounds(0.02)
        expected = linprog(-gains, [prices, np.ones(len(prices))], [reference.rate, 1]).x
        assert reference.solve_program()[1:] == pytest.approx(expected, abs=1e-6)
        shares = np.bincount(agent.act_many(20_000), minlength=101)[reference.sizes] / 20_000
        assert shares == pytest.approx(expected, abs=0.015)


def test_throttled_plays_the_unconstrained_size_in_the_controlled_share():
    env = make_env(horizon=10_000)
    agent = Throttled.for_env(env, seed=0)
    sizes, observations, _ = run_steps(agent, env, env.reset(seed=0)[0], 4000)
    prices, budgets_left, times_left = observations[:, 2:5].T
    weights = np.exp(-np.arange(4000)[::-1] / Throttled.memory)
    expected = 0.21 * budgets_left[-1] / times_left[-1] * (weights @ (sizes > 0)) / (weights @ prices)
    actions = agent.act_many(2000)
    assert (agent.share, np.mean(actions > 0)) == pytest.approx((expected, expected), rel=0.04)
    assert np.median(actions[actions > 0]) == pytest.approx(15, rel=0.3)


def test_paced_greedy_is_ahead_of_every_baseline():
    names = "paced", "ucb-bwk", "primal-dual-bwk", "dual-osub", "throttled"
    regrets = [evaluate(name, 1, 10_000, 1, env=BUDGET_ID).mean_regret for name in names]
    assert 2 * regrets[0] < min(regrets[1:])


def test_ppo_reads_the_observation_and_prices_its_spend():
    env = make_env(
        max_size=5, segments=SEGMENTS, observe_segment=True, period=50, observe_phase=True, horizon=9000
    )
    context = {"observed_segments": 2, "observe_phase": True}
    agent, batches = make_agent("ppo", 5, None, 0, env_id=BUDGET_ID, budget_per_auction=0.01, **context), []
    train_batch = agent._train_batch
    agent._train_batch = lambda *batch: (batches.append(batch), train_batch(*batch))
    observation = env.reset(seed=0)[0]
    actions, observations, _ = run_steps(agent, env, observation, 128)
    assert batches[0][0].tolist() == np.vstack([observation, observations]).tolist()
    assert batches[0][1].tolist() == actions.tolist()
    assert agent.multiplier == agent.step
    probabilities = agent.model.policy.get_distribution(agent.model.policy.obs_to_tensor(observations[-1])[0])
    shares = np.bincount(agent.act_many(20_000, observations[-1]), minlength=6) / 20_000
    assert shares == pytest.approx(probabilities.distribution.probs[0].tolist(), abs=0.015)
