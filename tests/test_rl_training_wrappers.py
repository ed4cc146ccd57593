"""`evaluate` refuses a model whose masks or observation wrappers it cannot reproduce."""

import copy

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.wrappers import NormalizeObservation, TransformObservation
from sb3_contrib import MaskablePPO
from sb3_contrib.common.wrappers import ActionMasker
from stable_baselines3 import A2C

from coalition_gym import ENV_ID, evaluate

MARKET = {"values": "uniform", "max_size": 6, "competitors": 3}


def test_a_model_with_action_masks_is_refused(tmp_path):
    env = ActionMasker(gym.make(ENV_ID, **MARKET), lambda env: np.arange(6) < 2)
    model = MaskablePPO("MlpPolicy", env)
    model.save(tmp_path / "model.zip")
    for agent in (model, str(tmp_path / "model.zip")):
        with pytest.raises(ValueError, match="needs action masks"):
            evaluate(agent, 1, 10, env=env)


@pytest.mark.parametrize(
    "wrap", [NormalizeObservation, lambda env: TransformObservation(env, np.square, env.observation_space)]
)
def test_a_model_in_memory_needs_its_observation_wrappers(wrap):
    env = wrap(gym.make(ENV_ID, **MARKET))
    model = A2C("MlpPolicy", env, seed=0).learn(30)
    with pytest.raises(ValueError, match=f"trained under {type(env).__name__}"):
        evaluate(model, 1, 10, **MARKET)
    env.update_running_mean = False
    reference_env, expected_regret = copy.deepcopy(env), 0.0
    observation, _ = reference_env.reset(seed=0)
    for _ in range(40):
        observation, *_, info = reference_env.step(model.predict(observation, deterministic=True)[0])
        expected_regret += info["regret"]
    assert evaluate(model, 1, 40, env=env).mean_regret == pytest.approx(expected_regret)


@pytest.mark.parametrize("env_id", ["CoalitionSubset-v0", "CoalitionBudget-v0", "CoalitionAllocation-v0"])
def test_a_trained_model_plays_each_problem_as_its_own_predict_does(env_id, tmp_path):
    env = gym.make(env_id, horizon=20)
    model = A2C("MlpPolicy", env, seed=0)
    model.save(path := tmp_path / "model.zip")
    observation, _ = env.reset(seed=0)
    expected_regret, is_over = 0.0, False
    while not is_over:
        observation, _, *ends, info = env.step(model.predict(observation, deterministic=True)[0][()])
        expected_regret, is_over = expected_regret + info["regret"], any(ends)
    for agent in (model, str(path)):
        assert evaluate(agent, 1, 20, env=env_id).mean_regret == pytest.approx(expected_regret)


@pytest.mark.parametrize("scenario", ["flat", "steady-and-wild"])
def test_a_saved_model_needs_its_normalization_statistics(scenario, tmp_path):
    def make_env():
        return NormalizeObservation(
            gym.make(ENV_ID if scenario == "flat" else "CoalitionSubset-v0", scenario=scenario)
        )

    A2C("MlpPolicy", make_env(), seed=0).learn(10).save(path := tmp_path / "model.zip")
    with pytest.raises(ValueError, match="wrappers"):
        evaluate(str(path), 1, 10, scenario=scenario)
    player = "coalition_agents.rl.model_player:" + (
        "ModelPlayer" if scenario == "flat" else "SubsetModelPlayer"
    )
    with pytest.raises(ValueError, match="has no statistics"):
        evaluate(player, 1, 10, env=make_env, agent_arguments={"path": path})
