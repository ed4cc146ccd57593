"""Many episodes at once: the state that the Gymnasium and Stable-Baselines3 vector environments share."""

from collections.abc import Mapping, Sequence
from typing import Any, override

import numpy as np
from gymnasium.error import ResetNeeded

from coalition_gym.checks import validate_int
from coalition_gym.envs.interface import (
    MarketMixin,
    MarketNotDrawnError,
    convert_for_json,
    create_view,
    get_first_key,
)
from coalition_gym.envs.problem import BatchEngine, EnvShape, Episode, MarketSource, Problem, StepResults
from coalition_gym.numerics.compiled import BoolArray, Float32Array, IntArray
from coalition_gym.numerics.streams import derive_child_keys, draw_key

MAX_ENVS = 1_000_000
MAX_DRAWN_SIZES = 100_000_000
MAX_OBSERVATION_ENTRIES = 1_000_000_000
_NO_KEY = -1


class _EpisodeLoop(BatchEngine):
    """The engine of a problem that has no compiled one: it steps one `Episode` per sub-environment."""

    def __init__(
        self, problem: Problem, markets: MarketSource, env_count: int, horizon: int, step_limit: int
    ) -> None:
        super().__init__(markets, env_count, horizon, step_limit)
        self._problem, self._action_set = (
            problem,
            EnvShape.from_markets(problem.interface, markets).action_set,
        )
        self._episodes: dict[int, Episode] = {}
        self._steps, self._terminated = np.full(env_count, step_limit), np.zeros(env_count, np.bool_)

    @property
    @override
    def terminated_mask(self) -> BoolArray:
        return self._terminated

    @override
    def get_drawn_parameters(self, env_index: int) -> dict[str, Any]:
        return self._problem.interface.read_parameters(self._episodes[env_index].market)

    @property
    @override
    def steps(self) -> IntArray:
        return self._steps

    @property
    @override
    def latest_segments(self) -> list[int]:
        return [self._episodes[env_index].latest_segment for env_index in range(self.env_count)]

    @override
    def start(self, env_indices: IntArray, keys: IntArray, observations: Float32Array) -> IntArray:
        for row, (env_index, key) in enumerate(zip(env_indices.tolist(), keys.tolist(), strict=True)):
            episode = self._problem.episode_type(self.markets.get_episode_market(key), self.horizon)
            self._episodes[env_index], observations[row] = episode, episode.start(key)
        self._steps[env_indices], self._terminated[env_indices] = 0, False
        return np.array([self._episodes[env_index].market.competitors for env_index in env_indices])

    @override
    def step(self, actions: Any, results: StepResults, ended_count: int) -> int:
        if np.shape(actions)[:1] != (self.env_count,):
            raise ValueError(f"actions must hold {self.env_count} actions, not the shape {np.shape(actions)}")
        env_indices: list[int] = np.flatnonzero(self._steps < self.step_limit).tolist()
        valid_actions = [self._action_set.validate(actions[env_index]) for env_index in env_indices]
        for column in results:
            column[:] = 0
        for env_index, action in zip(env_indices, valid_actions, strict=True):
            observation, gain, size, regret = self._episodes[env_index].step(action)
            results.observations[env_index], results.gains[env_index] = observation, gain
            results.sizes[env_index], results.regrets[env_index] = size, regret
            self._terminated[env_index] = self._episodes[env_index].is_terminated
        self._steps[env_indices] += 1
        self._steps[self._terminated] = self.step_limit
        results.ended[env_indices] = self._steps[env_indices] == self.step_limit
        return int(np.count_nonzero(self._steps == self.step_limit))


class EnvBatch:
    """Independent episodes, each identical to the single environment's under its seed.

    Args:
        problem: the problem to run.
        markets: the markets of all sub-environments.
        env_count: the number of sub-environments.
        horizon: the number of auctions that fixes the times of market changes.
        step_limit: the number of auctions after which an episode ends; at most `horizon`.
        render_mode: one of `RENDER_MODES`, or None.
    """

    def __init__(
        self,
        problem: Problem,
        markets: MarketSource,
        env_count: int,
        horizon: int,
        step_limit: int,
        render_mode: str | None,
    ) -> None:
        self.env_count = env_count = validate_int("num_envs", env_count, 1, MAX_ENVS)
        self._problem, self._horizon, self._step_limit = problem, horizon, step_limit
        self.parameters: list[dict[str, Any]] = []
        """The interface's `public_parameters` in each sub-environment. It is updated in place."""
        self.set_markets(markets)
        self._views = [create_view(problem, render_mode) for _ in range(env_count)] if render_mode else []
        self._keys, self._child_keys = np.full((2, env_count), _NO_KEY)
        """Each episode's key, and a cache of the next one's: deriving one key costs as much as hundreds."""
        self.ended_count = env_count
        """The number of sub-environments that need a reset."""
        self.is_started = False
        """Whether every sub-environment has been reset at least once."""
        self.last_gains = np.full(env_count, np.nan)
        self.competitors = np.full(env_count, markets.competitors or 1)
        self.key_generator: np.random.Generator | None = None
        """If set, episodes without a seed draw their keys from it."""

    def set_markets(self, markets: MarketSource) -> None:
        """Use `markets` from the next reset, which must cover every sub-environment."""
        action_set, schema = EnvShape.from_markets(self._problem.interface, markets)
        width = schema.width
        arguments = markets, self.env_count, self._horizon, self._step_limit
        engine_type = self._problem.batch_engine_type
        engine = engine_type(*arguments) if engine_type else _EpisodeLoop(self._problem, *arguments)
        max_sizes = MAX_DRAWN_SIZES // getattr(markets, "regret_row_count", 1)
        if markets.is_drawn and self.env_count * markets.max_size > max_sizes:
            raise ValueError(
                "with a market for each sub-environment, num_envs × max_size may be "
                f"{max_sizes:,} at most, not {self.env_count * markets.max_size:,}"
            )
        if self.env_count * width > MAX_OBSERVATION_ENTRIES:
            raise ValueError(
                f"num_envs × observed segments or campaigns may be {MAX_OBSERVATION_ENTRIES:,} at most, "
                f"not {self.env_count * width:,}"
            )
        self.markets, self.observation_width, self._engine, self._action_set = (
            markets,
            width,
            engine,
            action_set,
        )
        self._ended_mask = np.ones(self.env_count, np.bool_)  # Reading the engine's steps takes longer.
        self.parameters[:] = [self._problem.interface.read_parameters(markets)] * self.env_count

    @property
    def ended_mask(self) -> BoolArray:
        """Which sub-environments need a reset."""
        return self._ended_mask.copy()

    def split_ended(self, ended: BoolArray) -> tuple[BoolArray, BoolArray]:
        """Return the latest step's `ended` as (terminated, truncated). Call it before any reset."""
        if not self.ended_count or (terminated := self._engine.terminated_mask) is None:
            return np.zeros(self.env_count, np.bool_), ended
        terminated = terminated & ended
        return terminated, ended ^ terminated

    def get_market(self, env_index: int) -> Any:
        """Return the market of the current episode in the sub-environment `env_index`."""
        if self.markets.is_drawn and self._keys[env_index] == _NO_KEY:
            raise MarketNotDrawnError
        return self.markets.get_episode_market(int(self._keys[env_index]))

    def reset(self, mask: BoolArray | None = None, seeds: Sequence[int | None] | None = None) -> Float32Array:
        """Start the sub-environments in `mask`, by default all, and return their first observations.

        `seeds` has an entry for every sub-environment, masked or not.
        """
        observations = self._start(np.arange(self.env_count) if mask is None else mask.nonzero()[0], seeds)
        self.is_started = self.is_started or bool(self._keys.min() != _NO_KEY)
        self.ended_count = int(np.count_nonzero(self.ended_mask))
        return observations

    def restart(self, env_indices: IntArray, observations: Float32Array) -> None:
        """Start the ended sub-environments `env_indices`, and overwrite their rows of `observations`."""
        observations[env_indices] = self._start(env_indices, None)
        self.ended_count -= len(env_indices)

    def _start(self, env_indices: IntArray, seeds: Sequence[int | None] | None) -> Float32Array:
        observations = np.zeros((len(env_indices), self.observation_width), np.float32)
        if not len(env_indices):
            return observations
        keys = self._choose_keys(env_indices, seeds)
        self.competitors[env_indices] = self._engine.start(env_indices, keys, observations)
        self._keys[env_indices], self._ended_mask[env_indices] = keys, False
        for env_index in env_indices.tolist() if self.markets.is_drawn and self.parameters[0] else ():
            drawn_parameters = self._engine.get_drawn_parameters(env_index)
            self.parameters[env_index] = self.parameters[env_index] | drawn_parameters
        for env_index in env_indices.tolist() if self._views else ():
            self._views[env_index].start(self.get_market(env_index), self._horizon)
        return observations

    def _choose_keys(self, env_indices: IntArray, seeds: Sequence[int | None] | None) -> IntArray:
        if _NO_KEY in (keys := self._child_keys[env_indices]).tolist():
            self._child_keys = derive_child_keys(self._keys, 0)
            keys = self._child_keys[env_indices]
        self._child_keys[env_indices] = _NO_KEY
        if seeds is not None and any(seed is not None for seed in seeds):
            self.key_generator = None
        if self.key_generator is not None:
            return np.array([draw_key(self.key_generator) for _ in env_indices])
        if seeds is not None or not self.is_started:
            for row, env_index in enumerate(env_indices.tolist()):
                seed = None if seeds is None else seeds[env_index]
                if seed is not None or self._keys[env_index] == _NO_KEY:
                    keys[row] = get_first_key(seed)
        return keys

    def step(self, actions: Any) -> StepResults:
        """Run one auction in each sub-environment whose episode has not ended, and return new arrays."""
        if not self.is_started:
            raise ResetNeeded("call reset() before step()")
        env_count = self.env_count
        results = StepResults(
            np.zeros((env_count, self.observation_width), np.float32),
            np.empty(env_count),
            np.empty(env_count, np.int64),
            np.empty(env_count),
            np.empty(env_count, np.bool_),
        )
        self.ended_count = self._engine.step(actions, results, self.ended_count)
        self.last_gains[:] = results.gains
        if self.ended_count:
            self._ended_mask |= results.ended
        if self._views:
            self._record_in_views(np.asarray(actions), results)
        return results

    def _record_in_views(self, actions: Any, results: StepResults) -> None:
        segments = self._engine.latest_segments
        for env_index in np.flatnonzero(results.ended | ~self.ended_mask).tolist():
            action = self._action_set.validate(actions[env_index])
            regret, observation = results.regrets.item(env_index), results.observations[env_index]
            self._views[env_index].record(action, regret, segments[env_index], observation)

    def render(self) -> tuple[Any, ...]:
        """Return each sub-environment's frame, or None for each if there is no render mode."""
        if not self.is_started:
            raise ResetNeeded("call reset() before render()")
        return tuple(view.render() for view in self._views) or (None,) * self.env_count

    def close(self) -> None:
        """Close any windows."""
        for view in self._views:
            view.close()


class VectorEnvMixin(MarketMixin):
    """Holds the `EnvBatch` of a Gymnasium or Stable-Baselines3 vector environment."""

    def _set_up_batch(self, env_count: int, render_mode: str | None, step_limit: int | None = None) -> None:
        self._horizon = self._requested_horizon or step_limit or self._horizon
        step_limit = min(self._horizon, step_limit or self._horizon)
        self._batch = EnvBatch(self.problem, self._markets, env_count, self._horizon, step_limit, render_mode)
        self._horizon = step_limit
        self.last_gains, self.last_competitors = self._batch.last_gains, self._batch.competitors
        self.last_parameters = self._batch.parameters

    @override
    def _adopt_horizon(self, horizon: int | None) -> None:
        """Do nothing, since `gym.make_vec` passes its step limit to the constructor."""

    def _change_all_markets(
        self, options: Mapping[str, Any], env_options: Sequence[Mapping[str, Any]]
    ) -> None:
        """Apply `options`, which must equal each sub-environment's entry of `env_options`."""
        for other in env_options:
            if other is not options and convert_for_json(other) != convert_for_json(options):
                raise ValueError(
                    "options must change the market of every sub-environment at once, and all in the same way"
                )
        self._change_market(options, self._batch.set_markets)

    @property
    def lane_competitors(self) -> IntArray:
        """The integer p of each sub-environment's episode; 1 where no reset has drawn it yet."""
        return self._batch.competitors.copy()
