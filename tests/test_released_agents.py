"""What earlier releases stored still opens, and their agents keep all that they had learnt.

No test here pins the next actions of a loaded agent, so an agent's rule is free to improve.
"""

import gzip
import io
import json
import pickle
import re
import runpy
import subprocess
import sys
import tarfile
import zipfile
from collections import Counter
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest

from coalition_agents import GuardedGreedy, SubsetGreedy
from coalition_agents.rl import SavedModel
from coalition_gym import load_agent, make_agent, read_log
from coalition_gym.cli import main
from coalition_gym.evaluation.leaderboard import read_entry
from released_agent import run_episode

DATA_DIRECTORY = Path(__file__).parent / "data"
FIXTURE_SCRIPT = runpy.run_path(str(DATA_DIRECTORY / "make_fixtures_9714f0d.py"))
iterate_leaves = FIXTURE_SCRIPT["iterate_leaves"]


def read_pickles(file_name):
    return pickle.loads(gzip.decompress((DATA_DIRECTORY / file_name).read_bytes()))


BANDIT_PICKLES = read_pickles("agents-7309252.pickle.gz")
RL_PICKLES = read_pickles("rl-agents-0.1.pickle.gz")
with tarfile.open(DATA_DIRECTORY / "agents-9714f0d.tar.xz") as tar_file:
    AGENT_FILES = {member.name: tar_file.extractfile(member).read() for member in tar_file}
MANIFEST = json.loads(AGENT_FILES.pop("manifest.json"))


def migrate_planner_leaves(leaves):
    """Drop the former planner's constants and subset plan, and move subset evidence to the learner.

    Guarded Greedy's `state` has a new layout, so test_guarded_context.py checks the auctions in it.
    """
    dropped = re.compile(r"\.tuning/[1-9]|^(/\d+)?\.(state|_(auctions|due|belief|subsets|tops|unfiled))\b")
    return {
        re.sub(r"^(/\d+)?\.evidence", r"\1.learners/0.evidence", path): digest
        for path, digest in leaves.items()
        if not dropped.search(path)
    }


def assert_contains_leaves(value, expected_leaves):
    """Assert that `value` holds each expected digest, at a path that differs only in attribute names."""
    if isinstance(value[0] if isinstance(value, list) else value, GuardedGreedy | SubsetGreedy):
        expected_leaves = migrate_planner_leaves(expected_leaves)
    actual, expected = (
        Counter((re.sub(r"\.\w+", ".", path), digest) for path, digest in leaves)
        for leaves in (iterate_leaves(value, ""), expected_leaves.items())
    )
    assert not expected - actual


def collect_actions(agent, env_arguments, step_count=150):
    env, actions = gym.make(**env_arguments), []
    observation = env.reset(seed=1)[0]
    for _ in range(step_count):
        actions.append(agent.act(observation))
        assert env.action_space.contains(actions[-1])
        observation, reward, *_ = env.step(actions[-1])
        agent.update(actions[-1], observation, reward)
    return np.array(actions).tolist()


def assert_continues_and_stores_again(agent, env_arguments, json_path=None):
    copies = [pickle.loads(pickle.dumps(agent))]
    if json_path is not None:
        agent.save(json_path)
        copies.append(load_agent(json_path))
    expected = collect_actions(agent, env_arguments)
    for agent_copy in copies:
        assert collect_actions(agent_copy, env_arguments) == expected


@pytest.mark.parametrize("file_name", AGENT_FILES)
def test_agent_of_9714f0d_keeps_its_state(file_name, tmp_path):
    path = tmp_path / file_name
    path.write_bytes(AGENT_FILES[file_name])
    agent = load_agent(path) if path.suffix == ".json" else pickle.loads(AGENT_FILES[file_name])
    entry = MANIFEST[path.stem]
    assert_contains_leaves(agent, entry["leaves"])
    if isinstance(agent, SubsetGreedy):  # The buffered auctions are learnt too.
        (learner,) = pickle.loads(pickle.dumps(agent)).learners
        learner.flush_rows()
        assert learner.evidence.auctions.sum() == int(entry["leaves"]["._auctions"])
    can_save = f"{path.stem}.json" in AGENT_FILES
    assert_continues_and_stores_again(agent, entry["env"], tmp_path / "again.json" if can_save else None)


@pytest.mark.parametrize("name", [name for name in MANIFEST if name.startswith("predict")])
def test_pickle_of_9714f0d_keeps_what_predict_learnt(name):
    agent = pickle.loads(AGENT_FILES[f"{name}.pickle"])
    pickled = pickle.dumps(agent)
    assert b"coalition_agents" not in pickled
    agent = pickle.loads(pickled)
    attributes = vars(agent._predictor).values()
    (learners,) = (value for value in attributes if type(value) is list and type(value[0]) is type(agent))
    assert_contains_leaves(learners, MANIFEST[name]["predictor_leaves"])
    env = gym.make(**MANIFEST[name]["env"])
    assert env.action_space.contains(agent.predict(env.reset(seed=0)[0])[0])


class RawObject:
    """The unmigrated attributes of a pickled object of this project."""

    def __new__(cls, *fields):
        instance = super().__new__(cls)
        instance.fields = fields
        return instance


class RawUnpickler(pickle.Unpickler):
    def find_class(self, module, name):
        return RawObject if module.startswith(("coalition", "released")) else super().find_class(module, name)


def assert_same_rng(agent, raw_agent):
    assert agent.rng.bit_generator.state == raw_agent.rng.bit_generator.state


@pytest.mark.parametrize("name", BANDIT_PICKLES)
def test_bandit_of_release_0_1_keeps_its_state(name, tmp_path):
    pickled, recorded_actions = BANDIT_PICKLES[name]
    agent, raw_agent = pickle.loads(pickled), RawUnpickler(io.BytesIO(pickled)).load()
    assert_same_rng(agent, raw_agent)
    assert (agent.max_size, agent.competitors) == (raw_agent.max_size, raw_agent.competitors)
    if name.endswith("Dither"):
        assert (agent.scale, agent.centre) == (raw_agent.scale, raw_agent.centre)
    elif name.startswith("gg"):
        assert agent.survivors == list(raw_agent.survivors)
    else:
        assert agent.state.tobytes() == raw_agent.state.tobytes()
    if name.startswith("pooled"):
        assert agent.tuning[: len(raw_agent.tuning.fields)] == raw_agent.tuning.fields
        assert_contains_leaves(agent.estimator, dict(iterate_raw_leaves(raw_agent.estimator)))
    if name.startswith(("lg", "gg")):
        for size, raw in raw_agent.estimators.items():
            sorted_count = raw.count - sum(map(len, raw._unsorted))
            expected_bids = np.sort(np.concatenate([raw._sorted[:sorted_count], *raw._unsorted]))
            np.testing.assert_array_equal(agent.estimators[size].bids, expected_bids)
        win_counts = agent.layout(agent.state).wins_at
        agent.flush_wins()
        bids = {size: estimator.bids for size, estimator in agent.estimators.items()}
        assert {size: len(values) for size, values in bids.items()} == {
            size: win_count for size, win_count in enumerate(win_counts, 1) if win_count
        }
        assert all(values[0] > 0 and np.all(np.diff(values) >= 0) for values in bids.values())
        assert np.mean(run_episode(agent, 1, 600)) == pytest.approx(np.mean(list(recorded_actions)), rel=0.2)
    env_arguments = {"id": "CoalitionAuction-v0", "max_size": 20}
    assert_continues_and_stores_again(agent, env_arguments, None if ":" in name else tmp_path / "agent.json")


def iterate_raw_leaves(raw_object):
    for name, value in vars(raw_object).items():
        yield from iterate_leaves(value, f".{name}")


@pytest.mark.parametrize("name", RL_PICKLES)
def test_rl_agent_of_release_0_1_keeps_its_state(name):
    pickled, _ = RL_PICKLES[name]
    agent, raw_agent = pickle.loads(pickled), RawUnpickler(io.BytesIO(pickled)).load()
    assert_same_rng(agent, raw_agent)
    model_attribute = "policy" if name == "saved" else "model"
    expected_leaves = dict(iterate_leaves(getattr(raw_agent, model_attribute), ""))
    assert_contains_leaves(getattr(agent, model_attribute), expected_leaves)
    fields, raw_state = agent.layout(agent.state), raw_agent.state
    assert agent.state[:4].tobytes() == raw_state[:4].tobytes()  # These include the key and the draw count.
    start, end = int(raw_state[4]), int(raw_state[5 if name == "saved" else 6])
    np.testing.assert_array_equal(agent.state[int(fields.network_offset) :], raw_state[end:])
    if name == "saved":
        np.testing.assert_array_equal(
            agent.state[agent.layout.get_state_length() :][: end - start], raw_state[start:end]
        )
    else:
        batch = agent.state[int(fields.batch_offset) : int(fields.network_offset)].reshape(-1, 5)
        np.testing.assert_array_equal(batch[:, :4].ravel(), raw_state[start:end])
        assert (fields.row_offset - fields.batch_offset) / 5 == (raw_state[5] - start) / 4
    assert_continues_and_stores_again(agent, {"id": "CoalitionAuction-v0", "max_size": 8, "competitors": 2})


def iterate_json_scalars(value):
    """Yield the scalars of a saved agent's tree, except for the names of types."""
    if isinstance(value, dict):
        is_instance = value.get("kind") in ("object", "instance")
        if value.get("name") == "Guarding" or value.get("type") == "guarded-greedy-config":
            return  # The constants of the former planner are dropped.
        if value.get("shape") == [3202]:
            return  # Guarded Greedy's `state` has a new layout.
        children = [value["state"], value.get("user_state", {})] if is_instance else value.values()
        yield from iterate_json_scalars(list(children))
    elif isinstance(value, list):
        for item in value:
            yield from iterate_json_scalars(item)
    else:
        yield value


def test_earliest_files_of_format_1_keep_their_state(tmp_path):
    with zipfile.ZipFile(DATA_DIRECTORY / "saved-agents-format-1.zip") as archive:
        paths = [Path(archive.extract(entry, tmp_path)) for entry in archive.infolist()]
    assert len(paths) >= 14
    for path in paths:
        agent = load_agent(path)
        agent.save(new_path := tmp_path / "again.json")
        expected, actual = (
            Counter(iterate_json_scalars(json.loads(file.read_text())["agent"])) for file in (path, new_path)
        )
        assert not expected - actual, path.name
        assert_continues_and_stores_again(agent, {"id": "CoalitionAuction-v0", "max_size": 20}, new_path)


def run_python(script, stdin=b""):
    subprocess.run([sys.executable, "-c", script], input=stdin, cwd=DATA_DIRECTORY.parent, check=True)


def test_all_pickles_load_in_a_fresh_process():
    pickles = [pickled for pickled, _ in [*BANDIT_PICKLES.values(), *RL_PICKLES.values()]]
    pickles += [content for name, content in AGENT_FILES.items() if name.endswith(".pickle")]
    script = (
        "import pickle, sys\nfor pickled in pickle.load(sys.stdin.buffer): pickle.loads(pickled).max_size"
    )
    run_python(script, pickle.dumps(pickles))


@pytest.mark.parametrize(
    ("module_name", "class_name"),
    [
        ("coalition_agents._beliefs", "Tuning"),
        ("coalition_gym.estimator.change_alarm", "ChangeAlarm"),
        ("coalition_gym.evaluation.prediction", "Predictor"),
    ],
)
def test_removed_module_can_be_the_first_that_a_pickle_imports(module_name, class_name):
    run_python(
        "import pickle, sys; pickle.load(sys.stdin.buffer)", f"c{module_name}\n{class_name}\n.".encode()
    )


@pytest.mark.parametrize(
    ("agent_name", "file_names"),
    [
        ("saved", {"path": "model-9714f0d.zip"}),
        (
            "saved-normalized",
            {"path": "model-normalized-9714f0d.zip", "vec_normalize": "vec-normalize-9714f0d.pickle"},
        ),
    ],
)
def test_sb3_model_of_9714f0d_keeps_its_weights(agent_name, file_names):
    entry = MANIFEST[agent_name]
    paths = {argument: DATA_DIRECTORY / file_name for argument, file_name in file_names.items()}
    agent = SavedModel.for_env(gym.make(**entry["env"]), **paths)
    weights = {path: digest for path, digest in entry["leaves"].items() if path.startswith(".policy/")}
    assert weights
    assert_contains_leaves(agent, weights)
    assert_continues_and_stores_again(agent, entry["env"])


def iterate_key_paths(value, path=""):
    if isinstance(value, dict):
        for key, item in value.items():
            yield f"{path}/{key}"
            yield from iterate_key_paths(item, f"{path}/{key}")


@pytest.mark.parametrize(
    ("name", "options"), [("sizes", []), ("segments", ["--by", "segment"]), ("subsets", [])]
)
def test_log_of_9714f0d_gives_advice_with_the_same_keys(name, options, tmp_path, capsys):
    log_path = DATA_DIRECTORY / f"log-{name}-9714f0d.csv"
    assert len(read_log(log_path)) == len(log_path.read_text().splitlines()) - 1
    main(["advise", str(log_path), "--json", *options, "--out", str(tmp_path)])
    advice = json.loads(capsys.readouterr().out)
    expected = json.loads((DATA_DIRECTORY / f"advice-{name}-9714f0d.json").read_text())
    assert advice["format_version"] == expected["format_version"]
    assert not set(iterate_key_paths(expected)) - set(iterate_key_paths(advice))


def test_results_file_of_9714f0d_opens():
    entry = read_entry(DATA_DIRECTORY / "results-format-2-9714f0d.json")
    assert (entry.name, entry.agent) == ("ucb", "ucb")


def test_scale_attribute_of_a_subclass_does_not_change_the_unit():
    agent = make_agent("released_agent:Dither", 20, 4)
    with pytest.raises(ValueError, match="from 0 to 1 "):
        agent.update_many([0], [[1, 2]], [2])


def test_a_pickled_agent_with_context_columns_can_be_saved(tmp_path):
    # It had one batch of 300 auctions, with a column "device".
    read_pickles("guarded-context-d82a44c.pickle.gz").save(tmp_path / "agent.json")
    agent = load_agent(tmp_path / "agent.json")
    assert agent._context_learner.auction_count + agent.state[0] == 300  # The rest are still buffered.
    assert len(agent.act_many(8, context={"device": "a"})) == 8
