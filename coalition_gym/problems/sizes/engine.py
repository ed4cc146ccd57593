"""The single and batched steps of `CoalitionAuction-v0`."""

from typing import Any, override

import numpy as np

from coalition_gym.agent.interface import AUCTION_ID, get_interface
from coalition_gym.checks import validate_action
from coalition_gym.envs.problem import BatchEngine, EnvShape, Episode, StepResults
from coalition_gym.market import Market, Markets
from coalition_gym.market.batch import create_scratch, get_feature_flags, step_batch
from coalition_gym.market.episode import (
    CURSOR,
    EPISODE_SIGNATURE,
    EpisodeArrays,
    create_cursors,
    get_latest_best_size,
    step_episode,
    write_batch_contexts,
    write_cursor_context,
)
from coalition_gym.numerics.array_pack import ArrayPack, make_pack_reader
from coalition_gym.numerics.compiled import Float32Array, IntArray, RecordArray, kernel
from coalition_gym.observations import BID_INDEX, SEGMENT_OFFSET, WON_INDEX, ObservationSchema

_FLOAT32 = np.dtype(np.float32)
_read_pack = make_pack_reader(f"{EPISODE_SIGNATURE}, AuctionCursor[::1], f4[:, :, :, ::1]")


@kernel("UniTuple(f8, 2)(i8, i8, f4[::1], i8)")
def _step_single(
    pack_address: int, action: int, observation: Float32Array, start: int
) -> tuple[float, float]:
    """Run one auction, fill in the zeroed `observation`, and return the gain and the regret.

    Any features and phase are written from the index `start`.
    """
    tables, regimes, regrets, phase_ends, cursors, features = _read_pack(pack_address)
    won, bid, gain, regret = step_episode(tables, regimes, regrets, phase_ends, cursors[0], action)
    observation[WON_INDEX], observation[BID_INDEX] = won, bid
    if start > SEGMENT_OFFSET:
        observation[SEGMENT_OFFSET + cursors[0].segment] = 1.0
    if start < len(observation):
        write_cursor_context(observation, start, features, phase_ends, cursors[0], 0)
    return gain, regret


def _write_first_contexts(
    observations: Float32Array,
    schema: ObservationSchema,
    features: Float32Array,
    ends: IntArray,
    cursors: RecordArray,
) -> None:
    """Write the context of each of the new `cursors` to its row of the zeroed `observations`."""
    if schema.get_width("segment"):
        observations[np.arange(len(cursors)), SEGMENT_OFFSET + cursors["segment"]] = 1.0
    if (start := schema.numeric_context.start) < schema.width:
        write_batch_contexts.call(
            observations, start, features, ends, cursors, np.ones(len(cursors), np.int64)
        )


class SizeEpisode(Episode):
    """An episode of `CoalitionAuction-v0`."""

    def __init__(self, market: Market, horizon: int) -> None:
        super().__init__(market, horizon)
        self.arrays = market.arrays.to_episode_arrays(horizon)
        self.schema = EnvShape.from_markets(get_interface(AUCTION_ID), market).schema
        self.features = market.arrays.observed_features
        self._max_size, self._width = market.max_size, self.schema.width
        self._context_start, self.cursors = self.schema.numeric_context.start, np.zeros(1, CURSOR)
        self._pack = ArrayPack(*self.arrays, self.cursors, self.features)

    @override
    def start(self, key: int) -> Float32Array:
        self.cursors[:] = create_cursors(self.arrays, [key])
        observation = np.zeros(self._width, _FLOAT32)
        if self._width > SEGMENT_OFFSET:
            _write_first_contexts(
                observation[None], self.schema, self.features, self.arrays.ends, self.cursors
            )
        return observation

    @override
    def step(self, action: Any) -> tuple[Float32Array, float, int, float]:
        if type(action) is not int or not 0 <= action < self._max_size:
            action = validate_action(action, self._max_size)
        observation = np.zeros(self._width, _FLOAT32)
        gain, regret = _step_single.call(self._pack.address, action, observation, self._context_start)
        return observation, gain, action + 1, regret

    @property
    @override
    def latest_best_size(self) -> int:
        return get_latest_best_size(self.arrays, self.cursors[0])

    @property
    @override
    def latest_segment(self) -> int:
        return self.cursors["last_segment"].item()


class CursorBatchEngine(BatchEngine):
    """Holds the cursors and the markets' arrays that `step_batch` takes, for the problem `env_id`."""

    env_id: str
    _writes_segments = False
    """Whether `step_batch` itself writes the one-hot of the segment."""

    def __init__(self, markets: Any, env_count: int, horizon: int, step_limit: int) -> None:
        super().__init__(markets, env_count, horizon, step_limit)
        self._arrays: Any = None
        self._features: Any = None
        self._action_set, self._schema = EnvShape.from_markets(get_interface(self.env_id), markets)
        self._feature_flags, self._scratch = 0, create_scratch()
        self._cursors = np.zeros(env_count, CURSOR)
        self._cursors["step"] = step_limit

    @property
    @override
    def steps(self) -> IntArray:
        return self._cursors["step"]

    @property
    @override
    def latest_segments(self) -> list[int]:
        return self._cursors["last_segment"].tolist()

    def _store_markets(self, env_indices: IntArray, arrays: EpisodeArrays, features: Float32Array) -> None:
        """Keep the `arrays` and `features` of the fixed market, or of those drawn for `env_indices`."""
        self._feature_flags |= get_feature_flags(arrays, self._writes_segments)
        if not self.markets.is_drawn:
            self._arrays, self._features = arrays, features
            return
        if self._arrays is None:
            shape = self.env_count, *self.markets.regime_shape
            regrets = np.zeros((self.env_count, *arrays.regrets.shape[1:]))
            ends = np.zeros((self.env_count, arrays.ends.shape[1]), np.int64)
            self._arrays = EpisodeArrays(arrays.tables, np.zeros(shape, arrays.regimes.dtype), regrets, ends)
            self._features = np.zeros((*shape, features.shape[-1]), np.float32)
        for target, source in zip((self._features, *self._arrays[1:]), (features, *arrays[1:]), strict=True):
            target[env_indices] = source  # A single regime is repeated for all segments.


class SizeBatchEngine(CursorBatchEngine):
    """Many episodes of `CoalitionAuction-v0`, stepped in one compiled call."""

    env_id = AUCTION_ID

    def __init__(self, markets: Markets, env_count: int, horizon: int, step_limit: int) -> None:
        super().__init__(markets, env_count, horizon, step_limit)
        self._writes_segments = markets.observed_segments > 0
        self._has_numeric_context = self._schema.numeric_context.start < self._schema.width

    @override
    def start(self, env_indices: IntArray, keys: IntArray, observations: Float32Array) -> IntArray | int:
        arrays, features, competitors = self._arrays, self._features, self.markets.competitors
        if self.markets.is_drawn or arrays is None:
            source = self.markets.build_market_arrays(keys) if self.markets.is_drawn else self.markets.arrays
            arrays, features = source.to_episode_arrays(self.horizon), source.observed_features
            competitors = source.competitors if self.markets.is_drawn else competitors
            self._store_markets(env_indices, arrays, features)
        self._cursors[env_indices] = cursors = create_cursors(arrays, keys)
        _write_first_contexts(observations, self._schema, features, arrays.ends, cursors)
        return competitors

    @override
    def step(self, actions: Any, results: StepResults, ended_count: int) -> int:
        raw_actions = np.asarray(actions)
        if raw_actions.shape == (self.env_count,) and raw_actions.dtype.kind in "iu":
            actions = np.ascontiguousarray(raw_actions, np.int64)
        else:
            actions = self.validate_each(raw_actions, self._action_set)
        ended_count = step_batch.call(
            *self._arrays,
            self._feature_flags,
            self._cursors,
            self.step_limit,
            actions,
            self._scratch,
            *results,
        )
        if ended_count < 0:  # The kernel found an action out of range.
            self.validate_each(raw_actions, self._action_set)
        if self._has_numeric_context:
            start, ends = self._schema.numeric_context.start, self._arrays.ends
            write_batch_contexts.call(
                results.observations, start, self._features, ends, self._cursors, results.sizes
            )
        return ended_count
