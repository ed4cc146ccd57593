"""The single and batched steps of `CoalitionSubset-v0`."""

from typing import Any, override

import numpy as np

from coalition_gym.actions import INT8_CONVERTERS, NO_WINNER, validate_subset
from coalition_gym.envs.problem import BatchEngine, Episode, StepResults
from coalition_gym.numerics.array_pack import ArrayPack, make_pack_reader
from coalition_gym.numerics.compiled import (
    BoolArray,
    Float32Array,
    FloatArray,
    IntArray,
    RecordArray,
    kernel,
    prefetch,
)
from coalition_gym.numerics.subset_sums import SubsetArray
from coalition_gym.observations import BID_INDEX, WINNER_OFFSET, WON_INDEX, get_subset_schema
from coalition_gym.problems.subsets.auction import BLOCK_SIZE, run_auctions
from coalition_gym.problems.subsets.episode import (
    SUBSET_EPISODE_SIGNATURE,
    SubsetEpisodeArrays,
    compute_size_and_index,
    compute_subset_regret,
)
from coalition_gym.problems.subsets.market import SubsetMarket, SubsetMarkets

MAX_TABULATED_REGRETS = 2**28
_FLOAT32, _INT8 = np.dtype(np.float32), np.dtype(np.int8)
_read_pack = make_pack_reader(f"{SUBSET_EPISODE_SIGNATURE}, i1[::1]")


@kernel("Tuple((f8, i8, f8))(i8, i1[:], f4[::1])")
def _step_single(
    pack_address: int, action: SubsetArray, observation: Float32Array
) -> tuple[float, int, float]:
    """Run one auction, fill in the zeroed `observation`, and return the gain, the size and the regret.

    If `action` is not binary or has the wrong length, the size is −1 and nothing changes.
    """
    arrays = _read_pack(pack_address)
    tables, sources, value_bounds, regimes, curves, distribution_indices = arrays[:6]
    regret_table, latest_subsets, blocks, cursors, subset = arrays[6:]
    if len(action) != len(subset):
        return 0.0, -1, 0.0
    for campaign in range(len(subset)):
        if action[campaign] & ~1:
            return 0.0, -1, 0.0
        subset[campaign] = action[campaign]
    cursor, block = cursors[0], blocks[0]
    size, index = compute_size_and_index(subset)
    if regret_table.size:
        regret = regret_table[0, index]
    else:
        regret = compute_subset_regret(
            curves, distribution_indices[0], latest_subsets[0], block, cursor, subset
        )
    block.key[0], block.step[0] = cursor.key, cursor.step
    run_auctions(tables, sources, value_bounds, regimes[0], distribution_indices, block, subset[None])
    cursor.step += 1
    if block.winner[0] != NO_WINNER:
        observation[WON_INDEX], observation[BID_INDEX] = 1.0, block.bid[0]
        observation[WINNER_OFFSET + block.winner[0]] = 1.0
    return block.gain[0], size, regret


@kernel(f"i8({SUBSET_EPISODE_SIGNATURE}, i8, i1[:, ::1], f4[:, ::1], f8[::1], i8[::1], f8[::1], b1[::1])")
def _step_batch(
    tables: FloatArray,
    sources: RecordArray,
    value_bounds: FloatArray,
    regimes: RecordArray,
    curves: FloatArray,
    distribution_indices: IntArray,
    regret_table: FloatArray,
    latest_subsets: SubsetArray,
    blocks: RecordArray,
    cursors: RecordArray,
    step_limit: int,
    subsets: SubsetArray,
    observations: Float32Array,
    gains: FloatArray,
    sizes: IntArray,
    regrets: FloatArray,
    truncated: BoolArray,
) -> int:
    """Return the number of episodes now at `step_limit`. Those that were there must have empty subsets."""
    has_own_markets, block, ended_count = len(distribution_indices) > 1, blocks[0], 0
    for start in range(0, len(subsets), BLOCK_SIZE):
        rows = subsets[start : start + BLOCK_SIZE]
        for row in range(len(rows)):
            env_index = np.uint64(start + row)
            block.key[row], block.step[row] = cursors[env_index].key, cursors[env_index].step
            block.market[row] = (start + row) * has_own_markets
            sizes[env_index], block.index[row] = compute_size_and_index(rows[row])
            prefetch(regret_table[block.market[row]], block.index[row])
        run_auctions(tables, sources, value_bounds, regimes[0], distribution_indices, block, rows)
        for row in range(len(rows)):
            env_index, market = np.uint64(start + row), np.uint64(block.market[row])
            if regret_table.size:
                regrets[env_index] = regret_table[market, np.uint64(block.index[row])]
            else:
                regrets[env_index] = compute_subset_regret(
                    curves,
                    distribution_indices[market],
                    latest_subsets[env_index],
                    block,
                    cursors[env_index],
                    rows[row],
                )
        for row in range(len(rows)):
            env_index, winner = np.uint64(start + row), block.winner[row]
            cursor, won = cursors[env_index], winner != NO_WINNER
            # After a loss this writes a 0 to the bid's entry, which avoids a branch.
            observations[env_index, np.uint64(WINNER_OFFSET + winner)] = won
            observations[env_index, WON_INDEX], observations[env_index, BID_INDEX] = won, block.bid[row]
            gains[env_index] = block.gain[row]
            regrets[env_index] *= cursor.step < step_limit
            truncated[env_index] = cursor.step == step_limit - 1
            cursor.step += cursor.step < step_limit
            ended_count += cursor.step == step_limit
    return ended_count


class SubsetEpisode(Episode):
    """An episode of `CoalitionSubset-v0`."""

    def __init__(self, market: SubsetMarket, horizon: int) -> None:
        super().__init__(market, horizon)
        self.arrays = SubsetEpisodeArrays.allocate(market)
        self._shape, self._width = (market.max_size,), get_subset_schema(market.max_size).width
        self._subset_buffer = np.zeros(self._shape, np.int8)
        self._pack = ArrayPack(*self.arrays, self._subset_buffer)

    @override
    def start(self, key: int) -> Float32Array:
        self.arrays.reset_episodes(0, key, self.market)
        return np.zeros(self._width, _FLOAT32)

    @override
    def step(self, action: Any) -> tuple[Float32Array, float, int, float]:
        # The fast paths only detect an invalid action; `validate_subset` then raises the error.
        subset = action
        if type(action) is not np.ndarray or action.ndim != 1:
            subset = validate_subset(action, self._shape)
        elif action.dtype is not _INT8:
            subset, converter = self._subset_buffer, INT8_CONVERTERS.get(action.dtype)
            if not (converter and len(action) == len(subset) and converter.call(action.ravel(), subset)):
                subset = validate_subset(action, self._shape)
        observation = np.zeros(self._width, _FLOAT32)
        gain, size, regret = _step_single.call(self._pack.address, subset, observation)
        if size < 0:
            validate_subset(action, self._shape)
        return observation, gain, size, regret


def validate_batch_actions(engine: BatchEngine, actions: Any, ended_count: int) -> SubsetArray:
    """Return `actions` as a subset for each episode of `engine`: empty for the `ended_count` that ended."""
    shape = (engine.env_count, engine.markets.max_size)
    if ended_count and np.shape(actions) == shape:
        actions = np.where((engine.steps == engine.step_limit)[:, None], 0, actions)
    return validate_subset(actions, shape, "actions")


class SubsetBatchEngine(BatchEngine):
    """Many episodes of `CoalitionSubset-v0`, stepped in one compiled call."""

    def __init__(self, markets: SubsetMarkets, env_count: int, horizon: int, step_limit: int) -> None:
        super().__init__(markets, env_count, horizon, step_limit)
        # Each drawn market stores the regret of every subset.
        max_env_count = MAX_TABULATED_REGRETS >> markets.max_size
        if markets.is_drawn and markets.best_is_exact and env_count > max_env_count:
            raise ValueError(f"num_envs may be {max_env_count:,} at most with {markets.description}")
        self._arrays: Any = None

    @property
    @override
    def steps(self) -> IntArray:
        if self._arrays is None:
            return np.full(self.env_count, self.step_limit)
        return self._arrays.cursors["step"]

    @override
    def start(self, env_indices: IntArray, keys: IntArray, observations: Float32Array) -> int:
        if self._arrays is None:
            self._arrays = SubsetEpisodeArrays.allocate(self.markets, self.env_count)
            self._arrays.cursors["step"] = self.step_limit
        arrays = self._arrays
        if self.markets.is_drawn:
            for env_index, key in zip(env_indices.tolist(), keys.tolist(), strict=True):
                market = self.markets.get_episode_market(key)
                arrays.distribution_indices[env_index] = market.distribution_indices
                arrays.regrets[env_index, : len(market.regrets)] = market.regrets
                arrays.reset_episodes(env_index, key, market)
        else:
            arrays.reset_episodes(env_indices, keys, self.markets)
        return self.markets.competitors

    @override
    def step(self, actions: Any, results: StepResults, ended_count: int) -> int:
        subsets = validate_batch_actions(self, actions, ended_count)
        return _step_batch.call(*self._arrays, self.step_limit, subsets, *results)
