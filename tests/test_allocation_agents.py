"""The agents of `CoalitionAllocation-v0`."""

import pickle

import gymnasium as gym
import numpy as np
import pytest

from coalition_agents import AllocationGreedy
from coalition_gym import ALLOCATION_ID, AuctionLog, evaluate, load_agent, make_agent
from coalition_gym.agent import list_bandit_names
from coalition_gym.cli import main
from coalition_gym.envs import RecordLog
from coalition_gym.evaluation.leaderboard.suite import make_suite
from coalition_gym.evaluation.rollout import run_episode
from coalition_gym.problems.allocation.market import make_allocation_market

NAMES = ["allocation-greedy", "cts", "cucb", "allocation-even"]
TWO_AUCTIONS = {"max_size": 3, "values": "uniform", "auctions": [{"competitors": 1}, {"competitors": 30}]}


def run_steps(agent, env, count):
    actions = []
    for _ in range(count):
        actions.append(agent.act())
        agent.update(actions[-1], *env.step(actions[-1])[:2])
    return np.array(actions)


def test_agents_are_registered():
    assert sorted(list_bandit_names(ALLOCATION_ID)) == sorted(NAMES)


@pytest.mark.parametrize("name", NAMES)
def test_fused_rollout_equals_the_plain_loop(name):
    arguments = TWO_AUCTIONS | {"max_size": 9, "exact_total": True}
    fused = evaluate(name, [4], 120, env=ALLOCATION_ID, **arguments)
    plain = evaluate(name, [4], 120, env=lambda: gym.make(ALLOCATION_ID, **arguments))
    np.testing.assert_array_equal(fused.regret, plain.regret)


@pytest.mark.parametrize("name", NAMES)
def test_loaded_agent_continues_exactly(name, tmp_path):
    env = gym.make(ALLOCATION_ID, exact_total=True, **TWO_AUCTIONS)
    agent = make_agent(name, 3, None, 0, auction_count=2, exact_total=True)
    env.reset(seed=0), run_steps(agent, env, 45)
    agent.save(tmp_path / "agent.json")
    expected = run_steps(load_agent(tmp_path / "agent.json"), pickle.loads(pickle.dumps(env)), 40)
    np.testing.assert_array_equal(run_steps(agent, env, 40), expected)
    assert (expected.sum(axis=1) == 3).all()


@pytest.mark.parametrize("name", ["cts", "cucb", "ppo"])
def test_baseline_learns_to_prefer_the_better_auction(name):
    arguments = TWO_AUCTIONS | {"max_size": 1}
    result = evaluate(name, [0], 3000, env=ALLOCATION_ID, **arguments)
    late_regret = result.final_regret[0] - np.interp(2000, result.steps, result.regret[0])
    assert late_regret / 1000 < 0.5 * make_allocation_market(**arguments).random_regret


def test_greedy_learns_from_batches_of_a_vector_environment():
    envs = gym.make_vec(ALLOCATION_ID, 500, horizon=5)
    agent, market = AllocationGreedy.for_env(envs, seed=0), envs.unwrapped.market
    envs.reset(seed=0)
    for _ in range(12):  # Two of these are autoreset steps.
        actions = agent.act_many(500)
        agent.update_many(actions, *envs.step(actions)[:2])
    assert market.compute_rewards(agent.best_allocation) > 0.98 * market.best_reward
    assert max(learner.evidence.auctions.sum() for learner in agent.learners) <= 5000


def test_greedy_returns_to_an_auction_that_began_badly():
    env = gym.make(ALLOCATION_ID, max_size=1, values="uniform", auctions=[{"competitors": 1}, {}])
    agent = AllocationGreedy.for_env(env, seed=0)
    observations = np.zeros((8, 8))
    observations[:, 0], observations[:2, 1:4] = 1, [[1, 0.02, 0.0001], [1, 0.03, 0.0002]]
    agent.update_many([[1, 0]] * 8, observations)
    env.reset(seed=0)
    for _ in range(30):
        actions = agent.act_many(200)
        agent.update_many(actions, [env.step(action)[0] for action in actions])
    assert agent.best_allocation.tolist() == [1, 0]  # It earns 1/6, and the other auction 1/30.


def test_greedy_retries_an_auction_whose_mean_was_three_standard_errors_low():
    auctions = [{"competitors": 1}, {"competitors": 1, "reserve": 0.3}]  # They earn 0.167 and 0.131.
    env = gym.make(ALLOCATION_ID, max_size=1, values="uniform", auctions=auctions)
    env.reset(seed=0)
    unlucky = np.array([env.step([1, 0])[0] for _ in range(200)])
    unlucky[:, 2:4] *= (1 / 6 - 3 * 0.236 / 200**0.5) / unlucky[:, 3].mean()
    agent = AllocationGreedy.for_env(env, seed=0)
    agent.update_many([[1, 0]] * 200, unlucky)
    run_episode(agent, env.unwrapped.market, 1, 20_000)
    assert agent.best_allocation.tolist() == [1, 0]


def test_greedy_allows_for_auctions_that_no_size_can_win(monkeypatch):
    # A rival with values up to 1 against campaigns with values up to 0.4: r(n) ∝ n / (n + 1) / (n + 2).
    rng, steps = np.random.default_rng(0), 4000
    values, rivals = np.sort(0.4 * rng.random((steps, 3))), rng.random(steps)
    won, gains = values[:, -1] > rivals, values[:, -1] - np.maximum(values[:, -2], rivals)
    observations = np.column_stack([np.full(steps, 3 / 30), won, won * values[:, -1], won * gains])

    def estimate_best_size():
        agent = AllocationGreedy(30, seed=0, auction_count=1)
        agent.update_many([[3]] * steps, observations)
        return agent.models[0].best_size

    best_size = estimate_best_size()
    monkeypatch.setattr("coalition_agents.allocation_greedy._TOP_HAZARD", 0.0)
    assert abs(best_size - 1.5) < abs(estimate_best_size() - 1.5)


def test_greedy_warm_starts_from_a_recorded_log_in_money():
    env = RecordLog(gym.make(ALLOCATION_ID), scale=250)
    env.reset(seed=0), env.action_space.seed(0)
    for _ in range(3000):
        env.step(env.action_space.sample())
    agent, market = AllocationGreedy.for_env(env, seed=0).warm_start(env.log), env.unwrapped.market
    assert market.compute_rewards(agent.best_allocation) > 0.98 * market.best_reward
    with pytest.raises(ValueError, match="each auction's index, from 0 to 3"):
        agent.warm_start(AuctionLog.from_arrays([3], [True], [100.0]))


def test_batch_outlier_is_not_learnt():
    env = gym.make(ALLOCATION_ID)
    agent, actions = AllocationGreedy.for_env(env, seed=0), [[7] * 4] * 400
    env.reset(seed=0)
    observations = np.array([env.step(action)[0] for action in actions])
    observations[17, 5:8] = 1, 1e6, 9e5
    agent.update_many(actions, observations)
    assert agent.excluded_rows["outlier"].tolist() == [17]
    assert agent.learners[1].evidence.gain_sums.sum() < 400


@pytest.mark.parametrize("outcome", [[3, 1, 0.5, 0.1], [1, 1, 0.5, 0.6], [1, 0, 0, 0.1], [1, 1, 0.5, np.nan]])
def test_invalid_observation_is_refused(outcome):
    with pytest.raises(ValueError, match="observations must"):
        AllocationGreedy(3, auction_count=2).update([3, 0], [*outcome, 0, 0, 0, 0], 0.1)


def test_leaderboard_runs_the_suite(tmp_path, capsys):
    options = ["--suite=allocation", "--seeds=2", "--horizon=20", "--jobs=1", f"--out={tmp_path}"]
    main(["leaderboard", "--agents", "cts", "allocation-even", *options])
    output = capsys.readouterr().out
    assert "cts" in output
    assert "allocation-even" in output
    assert "fail" not in output.lower()


def test_suites_of_different_markets_differ():
    sources = [make_allocation_market(reserve=reserve) for reserve in (0.1, 0.2)]
    assert len({make_suite(scenarios=[source]).identity for source in sources}) == 2
