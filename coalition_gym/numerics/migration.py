"""Migrations of stored state. No other module contains a former module, class or attribute name.

Version 0 of a tag is the state from before type tags: saved-agent format 1, and the pickles of commits
7309252 (release 0.1) and 9714f0d. Its keys are the attribute names of those commits, less a leading
underscore.

To change what a class stores, raise its version in `@stable_type`, and add an entry for the former version to
`_STEPS` or `_RENAMED_KEYS`. A step uses literal offsets, never a current `Layout`, which may change later.
"""

import sys
from array import array as typed_array
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from types import ModuleType
from typing import Any, Self, override

import numpy as np

lazy from coalition_gym.numerics import saved

type State = dict[str, Any]

_UNTAGGED_CLASSES: dict[str, dict[str, str | None]] = {
    "coalition_agents._beliefs": {"Tuning": "pooled-greedy-config"},
    "coalition_agents._guarding": {"Guarding": "guarded-greedy-config"},
    "coalition_agents._probing": {"Prober": "prober"},
    "coalition_agents._segment_learner": {"Belief": "model-summary", "SegmentLearner": "segment-learner"},
    "coalition_agents._subset_guarding": {"SubsetTuning": "guarded-greedy-config"},
    "coalition_agents.exp3": {"EXP3": "exp3"},
    "coalition_agents.fixed_size": {"Fixed": "fixed"},
    "coalition_agents.greedy_grid": {"GreedyGrid": "greedy-grid", "_Assessment": None},
    "coalition_agents.guarded_greedy": {"GuardedGreedy": "guarded-greedy"},
    "coalition_agents.kl_ucb": {"KLUCB": "kl-ucb"},
    "coalition_agents.local_greedy": {"LocalGreedy": "local-greedy"},
    "coalition_agents.osub": {"OSUB": "osub"},
    "coalition_agents.pooled_greedy": {"PooledGreedy": "pooled-greedy"},
    "coalition_agents.random_size": {"Random": "random"},
    "coalition_agents.rl._network": {"Perceptron": "perceptron"},
    "coalition_agents.rl._trained": {"Reading": "input-format"},
    "coalition_agents.rl.dqn": {"DQN": "dqn"},
    "coalition_agents.rl.model_player": {
        "ModelPlayer": "model-player",
        "SubsetModelPlayer": "subset-model-player",
    },
    "coalition_agents.rl.on_policy": {"A2C": "a2c", "PPO": "ppo"},
    "coalition_agents.rl.saved_model": {"SavedModel": "saved-model"},
    "coalition_agents.sliding_osub": {"SlidingOSUB": "sliding-osub"},
    "coalition_agents.subset_baselines": {"SubsetAll": "subset-all", "SubsetRandom": "subset-random"},
    "coalition_agents.subset_greedy": {
        "SubsetBelief": "subset-model-summary",
        "SubsetGreedy": "subset-greedy",
    },
    "coalition_agents.subset_ppo": {"SubsetPPO": "subset-ppo"},
    "coalition_agents.subset_reinforce": {"SubsetReinforce": "subset-reinforce"},
    "coalition_agents.thompson": {"Thompson": "thompson"},
    "coalition_agents.ucb1": {"UCB1": "ucb1"},
    "coalition_gym.agent.prediction": {"Predictor": "predictor"},
    "coalition_gym.estimator.bounds": {"Bounds": None},
    "coalition_gym.estimator.change_alarm": {"ChangeAlarm": "change-detector"},
    "coalition_gym.estimator.evidence": {"Evidence": "evidence"},
    "coalition_gym.estimator.pooled": {"PooledEstimator": "pooled-estimator"},
    "coalition_gym.estimator.power": {"PowerEstimator": "power-estimator"},
    "coalition_gym.evaluation.prediction": {"Predictor": "predictor"},
}
"""The tag of each class that version 0 names, by module. None marks a class whose instances are discarded."""

_UNTAGGED_ATTRIBUTES = {
    "agent": "max_size competitors _scale rng _predictor pretrained",
    "change-detector": "auctions _units _signals",
    "compiled-agent": "state _action _must_choose _in_turn _is_plain",
    "evidence": "most_wins actions totals sample _pooled _pooled_wins",
    "fixed": "size",
    "frozen-agent": "policy deterministic _exploration _recurrent_state",
    "greedy-grid": "bounds unimodal grid survivors _reaches _assessments",
    "guarded-greedy": "tuning learners _in_batch",
    "guarded-greedy-config": (
        "refresh doubt band_doubt group_spread free_spread probing margin scrutiny long_run audit "
        "late_probing patience rivalry"
    ),
    "local-greedy": "alpha",
    "model-player": "_source _shape _window _is_new",
    "model-summary": "name reason best_size since",
    "pooled-estimator": "count _summary",
    "pooled-greedy": "use_price tuning estimator estimated_competitors _first_guess _prober",
    "pooled-greedy-config": (
        "lead start bidders_below tail headroom spread footroom guess optimism probe_share long_run"
    ),
    "power-agent": "estimators _backlog _condensed_at",
    "power-estimator": "size competitors count _counts _sorted _packed _room _unsorted",
    "predictor": "_last_gains _last_competitors _build _has_heard _learners _actions",
    "prober": "_tuning _credit _wins",
    "round-agent": "campaign_names round_length _plan _dealt _sent _outcomes",
    "saved-model": "needs_rewards _observed _reading _normalizer",
    "segment-learner": (
        "max_size competitors tuning belief sizes shares evidence _alarm _recent _filed _due _postponed"
    ),
    "sliding-osub": "window",
    "subset-greedy": "tuning evidence _unfiled _auctions _due _belief _subsets _tops",
    "subset-model-summary": "name reason best_subset",
    "subset-ppo": "_network _observations _actions _gains _played",
    "subset-reinforce": "rate patience entropy logits _first_logit _auctions _squares",
    "training-agent": "schedule_auctions model _perceptron",
    "wins-agent": "refresh",
}
"""The attributes that each class added to its bases in version 0, in the order that format 1 encoded them."""

_RENAMED_KEYS: dict[tuple[str, int], dict[str, str]] = {
    ("compiled-agent", 0): {"in_turn": "is_alternating", "is_plain": "has_fast_path"},
    ("evidence", 0): {"most_wins": "max_wins"},
    ("frozen-agent", 0): {"exploration": "exploration_rate"},
    ("guarded-greedy-config", 0): {"doubt": "z_threshold", "band_doubt": "band_z_threshold"},
    ("model-player", 0): {"shape": "observation_shape", "is_new": "is_new_frame"},
    ("pooled-greedy", 0): {"first_guess": "initial_competitors"},
    ("pooled-greedy-config", 0): {
        "tail": "tail_factor",
        "headroom": "upper_margin",
        "spread": "range_factor",
        "footroom": "lower_margin",
        "lead": "initial_size_factor",
        "start": "initial_size_exponent",
        "guess": "competitors_factor",
        "long_run": "long_run_wins",
    },
    ("power-estimator", 0): {"sorted": "sorted_count", "room": "buffer"},
    ("predictor", 0): {"has_heard": "has_received_rewards"},
    ("prober", 0): {"credit": "regret_budget", "wins": "last_win_count"},
    ("round-agent", 0): {"dealt": "plan_index", "sent": "pending_subsets", "outcomes": "pending_outcomes"},
    ("saved-model", 0): {"observed": "env_segment_count", "reading": "input_format"},
    ("segment-learner", 0): {
        "belief": "summary",
        "alarm": "detector",
        "recent": "recent_rows",
        "filed": "flushed_count",
        "due": "next_refit_step",
        "postponed": "deferred_fit",
    },
    ("subset-greedy", 0): {
        "unfiled": "buffer",
        "auctions": "auction_count",
        "due": "next_refit_step",
        "belief": "summary",
        "tops": "cumulative_probabilities",
    },
    ("subset-ppo", 0): {"played": "row_index"},
    ("subset-reinforce", 0): {
        "first_logit": "initial_logit",
        "auctions": "auction_count",
        "squares": "sum_of_squares",
        "patience": "decay_timescale",
    },
}
"""For a tag and version, the keys that have another name in the next version. It applies after the step."""


def _migrate_greedy_grid(state: State) -> None:
    """Move release 0.1's list of survivors into the state array. The agent recomputes its bounds."""
    if "assessments" not in state:
        return
    del state["assessments"], state["reaches"]
    survivors = np.array(state.pop("survivors")) - 1
    survivor_count_index, first_row_index, row_count = 6, 12304, 7
    size_count = int(state["state"][0])
    array = np.pad(state["state"], (0, first_row_index + row_count * size_count - len(state["state"])))
    array[survivor_count_index] = len(survivors)
    array[first_row_index + size_count :][: len(survivors)] = survivors
    state["state"] = array


def _migrate_power_estimator(state: State) -> None:
    """Convert release 0.1's list of unsorted arrays, and its sorted array with spare capacity."""
    if not isinstance(state.get("unsorted"), list):
        return
    unsorted_bids = np.concatenate([[], *state["unsorted"]])
    sorted_count = state["count"] - len(unsorted_bids)
    state["room"] = state["sorted"][:sorted_count].astype(np.float64)
    state |= {"counts": None, "sorted": sorted_count, "unsorted": typed_array("d", unsorted_bids.tobytes())}


def _migrate_online_learner(state: State) -> None:
    """Append the segment column to the batch rows of release 0.1."""
    model, array = state["model"], state["state"]
    header_length, column_count = 8, 5
    batch_start, next_row_start, network_start = array[4:7].astype(int)
    batch_length = model.train_freq.frequency if hasattr(model, "train_freq") else model.n_steps
    batch = array[batch_start:network_start].reshape(batch_length + 1, -1)
    if batch.shape[1] == column_count:
        return
    row_index = (next_row_start - batch_start) // batch.shape[1]
    batch = np.pad(batch, [(0, 0), (0, column_count - batch.shape[1])])
    state["state"] = np.concatenate([array[:header_length], batch.ravel(), array[network_start:]])
    state["state"][4:7] = header_length + np.array([0, row_index * column_count, batch.size])


def _migrate_saved_model(state: State) -> None:
    """Add the frame, the window and the history's last entry to the state array of release 0.1."""
    if "normalizer" not in state:
        return
    array, (width,) = state["state"], state["policy"].observation_space.shape
    header_length, reconsider = 10, -1
    memory_start, network_start = array[4:6].astype(int)
    zeros = np.zeros(width)
    means, deviations, limit = state.pop("normalizer") or (zeros, np.ones(width), np.inf)
    memory = np.append(array[memory_start:network_start], 1.0)
    window = np.concatenate([[width, limit], zeros, means, deviations, zeros])
    offsets = header_length + np.cumsum([len(memory), width, len(window)])
    header = [*array[:4], 0, reconsider, width, *offsets]
    state["state"] = np.concatenate([header, memory, zeros, window, array[network_start:]])
    state["reading"] = 1, width, 0


def _migrate_guarded_config(state: State) -> None:
    """Drop the constants of the former planner, except those whose meaning is unchanged."""
    for key in state.keys() - {"refresh", "z_threshold", "band_z_threshold"}:
        del state[key]


def _migrate_subset_greedy(state: State) -> None:
    """Move the evidence and the buffered auctions into a learner, which replans when it is next used."""
    # Only the first constant has the same position in a pickle of the former class.
    tuning = state["tuning"] = saved.call_constructor("guarded-greedy-config", state["tuning"][0])
    learner: Any = saved.call_constructor("subset-learner", np.ones(state["max_size"], np.bool_), tuning)
    learner.evidence, learner.is_stale, state["learners"] = state.pop("evidence"), True, [learner]
    learner._next_refit_step = state["next_refit_step"]
    for columns in state.pop("buffer"):
        learner.add_auctions(*columns, state["rng"])
    for key in ("auction_count", "next_refit_step", "summary", "subsets", "cumulative_probabilities"):
        del state[key]


def _migrate_guarded_greedy(state: State) -> None:
    """Move each segment's buffered rows into one buffer, with the segment in a fourth column."""
    (next_segment, current_segment, _), blocks = state["state"][:3], state["state"][3:].reshape(-1, 3199)
    rows = [
        np.column_stack([block[127:].reshape(-1, 3), np.full(1024, segment)])[: int(block[0])]
        for segment, block in enumerate(blocks)
    ]
    header, buffer = np.zeros(537), np.append(np.vstack(rows), np.zeros(4 * 1024))
    header[:5] = blocks[:, 0].sum(), blocks[:, 1].min(), blocks[0, 2], 1, len(header) + len(buffer)
    header[[12, 271]] = next_segment, current_segment
    state |= {"state": np.append(header, buffer), "segment_count": len(blocks)}


_STEPS: dict[tuple[str, int], Callable[[State], object]] = {
    ("context-learner", 1): lambda state: state.pop("is_off_policy", None),
    ("greedy-grid", 0): _migrate_greedy_grid,
    ("guarded-greedy-config", 1): _migrate_guarded_config,
    ("guarded-greedy", 1): _migrate_guarded_greedy,
    ("online-learner", 0): _migrate_online_learner,
    ("power-estimator", 0): _migrate_power_estimator,
    ("saved-model", 0): _migrate_saved_model,
    ("subset-greedy", 1): _migrate_subset_greedy,
}
"""For a tag and version, the function that converts a state to the next version in place.

The state includes the keys of the class's bases, which have been migrated already. That of a saved agent has
only the keys of `saved`, and that of a pickle only those of the instance's `__dict__`.
"""


def migrate_state(state: State, tag: str, stored_version: int, current_version: int) -> None:
    """Convert the part of `state` that `tag` owns from `stored_version` to `current_version`, in place."""
    if stored_version > current_version:
        raise ValueError(
            f"the state of {tag!r} has version {stored_version}, "
            f"and this coalition-gym reads up to {current_version}: upgrade"
        )
    for version in range(max(stored_version, 0), current_version):
        if step := _STEPS.get((tag, version)):
            step(state)
        renamed_keys = _RENAMED_KEYS.get((tag, version), {})
        state |= {new: state.pop(old) for old, new in renamed_keys.items() if old in state}


def get_untagged_class_tag(module_name: str, class_name: str) -> str | None:
    """Return the tag of the class that version 0 calls `class_name` in `module_name`; None for a user's."""
    return _UNTAGGED_CLASSES.get(module_name, {}).get(class_name)


def get_untagged_attributes(tag: str) -> list[str]:
    """Return the attribute names that the class with `tag` added to its bases in version 0."""
    return _UNTAGGED_ATTRIBUTES.get(tag, "").split()


def split_untagged_attributes(attributes: State, tags: Iterable[str]) -> tuple[State, State]:
    """Return the version 0 `attributes` that belong to `tags` by key, and a user's by name."""
    user_state = dict(attributes)
    names = [name for tag in tags for name in get_untagged_attributes(tag)]
    return {name.removeprefix("_"): user_state.pop(name) for name in names if name in user_state}, user_state


class _Discarded:
    """A substitute for a named tuple that a migration step deletes."""

    def __new__(cls, *fields: object) -> Self:
        return super().__new__(cls)


class _PositionalTuple:
    """A substitute for a named tuple whose fields have changed: version 0 pickled them by position."""

    tag: str

    def __new__(cls, *fields: object) -> Any:
        state = dict(zip(get_untagged_attributes(cls.tag), fields, strict=False))
        return saved.create_tuple(cls.tag, {cls.tag: 0}, state, {})


class _FormerNameFinder:
    """Makes the names in `_UNTAGGED_CLASSES` resolve, since `pickle` imports each class by name.

    Each listed module gets a `__getattr__`, and one that no longer exists is imported as an empty module.
    """

    def __init__(self, get_class: Callable[[str], type]) -> None:
        self._get_class = get_class

    def find_spec(self, name: str, path: Sequence[str] | None, target: object = None) -> ModuleSpec | None:
        if name not in _UNTAGGED_CLASSES:
            return None
        spec = PathFinder.find_spec(name, path)
        if spec is None:
            return ModuleSpec(name, self)  # type: ignore[arg-type]
        if type(spec.loader) is SourceFileLoader:
            spec.loader = _SourceLoader(name, spec.loader.path, self.create_module)
        return spec

    def create_module(self, spec: ModuleSpec) -> ModuleType:
        return self.add_former_names(ModuleType(spec.name))

    def exec_module(self, module: ModuleType) -> None:
        pass

    def add_former_names(self, module: ModuleType) -> ModuleType:
        vars(module).setdefault("__getattr__", partial(self._get_former_class, module.__name__))
        return module

    def _get_former_class(self, module_name: str, name: str) -> type:
        if name not in _UNTAGGED_CLASSES[module_name]:
            raise AttributeError(f"module {module_name!r} has no attribute {name!r}")
        tag = get_untagged_class_tag(module_name, name)
        if tag is None:
            return _Discarded
        cls = self._get_class(tag)
        return type(name, (_PositionalTuple,), {"tag": tag}) if tag == "guarded-greedy-config" else cls


class _SourceLoader(SourceFileLoader):
    """Runs a source file in the module that `create_module` returns."""

    def __init__(self, name: str, path: str, create_module: Callable[[ModuleSpec], ModuleType]) -> None:
        super().__init__(name, path)
        self._create_module = create_module

    @override
    def create_module(self, spec: ModuleSpec) -> ModuleType:
        return self._create_module(spec)


def install_import_hook(get_class: Callable[[str], type]) -> None:
    """Let `pickle.loads` find the classes of version 0. `get_class` returns the class for a type tag."""
    finder = _FormerNameFinder(get_class)
    sys.meta_path.insert(0, finder)
    for name in _UNTAGGED_CLASSES.keys() & sys.modules.keys():
        finder.add_former_names(sys.modules[name])
