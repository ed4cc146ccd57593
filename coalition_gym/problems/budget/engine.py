"""The single and batched steps of `CoalitionBudget-v0`: the auction of sizes, followed by its accounting.

Kernels index regrets by *column*: the size minus 1, as the auction's kernels expect, and N for a skip. A skip
therefore runs an auction of size N + 1, whose outcome is discarded.
"""

from typing import Any, override

import numpy as np

from coalition_gym.agent.interface import BUDGET_ID, get_interface
from coalition_gym.envs.problem import EnvShape, Episode, StepResults
from coalition_gym.market.batch import step_batch
from coalition_gym.market.episode import (
    EPISODE_SIGNATURE,
    create_cursors,
    step_episode,
    update_segment,
    write_cursor_context,
)
from coalition_gym.numerics.array_pack import ArrayPack, make_pack_reader
from coalition_gym.numerics.compiled import (
    BoolArray,
    Fields,
    Float32Array,
    FloatArray,
    IntArray,
    inline_kernel,
    kernel,
    register_record_type,
)
from coalition_gym.observations import (
    BID_INDEX,
    BUDGET_LEFT_INDEX,
    PRICE_INDEX,
    TIME_LEFT_INDEX,
    WON_INDEX,
    get_budget_schema,
)
from coalition_gym.problems.budget.market import BudgetMarket
from coalition_gym.problems.sizes.engine import CursorBatchEngine

ACCOUNT = register_record_type(
    "BudgetAccount",
    [
        ("budget", "f8"),
        ("spend", "f8"),
        ("multiplier", "f8"),
        ("terminal_regret", "f8"),
        ("horizon", "i8"),
        ("context_start", "i4"),  # The index in an observation of the features and the phase.
        ("is_terminated", "?"),
    ],
)
"""The budget of one episode, and how much of it is spent."""
_STATE = f"{EPISODE_SIGNATURE}, f4[:, :, :, ::1], f8[:, ::1], AuctionCursor[::1], BudgetAccount[::1]"
read_state = make_pack_reader(_STATE)
"""Returns the auction's arrays, the features, each phase's mean of max L, the cursors and the accounts."""
_read_batch_state = make_pack_reader(f"{_STATE}, AuctionScratch[::1], i8[::1], f8[:, ::1]")
"""Returns those, and the scratch space of the auctions, of their columns and of their outcomes."""
_run_auctions = inline_kernel(step_batch.py_func)

_FLOAT32 = np.dtype(np.float32)
_SEGMENT_OFFSET: int = get_budget_schema()["segment"].start
_BUDGET_TOLERANCE = 1e-12
"""The fraction of the budget that may be left at termination, since a sum of prices has rounding errors."""


@inline_kernel
def _sum_phase_values(values: FloatArray, ends: IntArray, market_index: int, step_count: int) -> float:
    """Return the sum of each auction's entry of `values` over the first `step_count` auctions."""
    cycle_count, remainder = divmod(step_count, ends[market_index, -1])
    total, start = 0.0, 0
    for phase in range(ends.shape[1]):
        length = ends[market_index, phase] - start
        total += values[market_index, phase] * (cycle_count * length + min(max(remainder - start, 0), length))
        start += length
    return total


@inline_kernel
def _charge_price(
    account: Fields, price: float, step: int, values: FloatArray, ends: IntArray, market_index: int
) -> None:
    """Add the `price` of auction number `step` to `account`, and terminate it at the budget or horizon."""
    account.spend += price
    if step == account.horizon or account.spend >= account.budget * (1 - _BUDGET_TOLERANCE):
        account.is_terminated = True
        account.terminal_regret = account.multiplier * (account.budget - account.spend) + (
            _sum_phase_values(values, ends, market_index, account.horizon)
            - _sum_phase_values(values, ends, market_index, step)
        )


@inline_kernel
def _write_outcome(
    observation: Float32Array, won: float, bid: float, price: float, account: Fields, step: int
) -> None:
    observation[WON_INDEX], observation[BID_INDEX], observation[PRICE_INDEX] = won, bid, price
    budget_left = 1.0 - account.spend / account.budget
    observation[BUDGET_LEFT_INDEX] = budget_left if budget_left > _BUDGET_TOLERANCE else 0.0
    observation[TIME_LEFT_INDEX] = (account.horizon - step) / account.horizon


@inline_kernel
def _write_context(
    observation: Float32Array,
    start: int,
    features: Float32Array,
    ends: IntArray,
    cursor: Fields,
    market_index: int,
) -> None:
    """Write the next auction's context to the zeroed `observation`, whose features begin at `start`."""
    if start > _SEGMENT_OFFSET:
        observation[_SEGMENT_OFFSET + cursor.segment] = 1.0
    if start < len(observation):
        write_cursor_context(observation, start, features, ends, cursor, market_index)


@inline_kernel
def step_budget(state: Any, size: int, observation: Float32Array) -> tuple[float, float]:
    """Run one auction, write the fields of `observation` before the context, and return (gain, regret)."""
    tables, regimes, regrets, ends, _, values, cursors, accounts = state
    cursor, account, column = cursors[0], accounts[0], size - 1 if size else regrets.shape[3] - 1
    won, bid, gain, regret = step_episode(tables, regimes, regrets, ends, cursor, column)
    if not size:
        won, bid, gain = False, 0.0, 0.0
    _charge_price(account, bid - gain, cursor.step, values, ends, 0)
    _write_outcome(observation, won, bid, bid - gain, account, cursor.step)
    return gain, regret + account.terminal_regret


@kernel("Tuple((f8, f8, b1))(i8, i8, f4[::1])")
def _step_single(address: int, size: int, observation: Float32Array) -> tuple[float, float, bool]:
    _, _, _, ends, features, _, cursors, accounts = state = read_state(address)
    gain, regret = step_budget(state, size, observation)
    _write_context(observation, accounts[0].context_start, features, ends, cursors[0], 0)
    return gain, regret, accounts[0].is_terminated


@kernel("void(i8, i8, i8[::1], i8[::1], f4[:, ::1])")
def _start_episodes(
    template_address: int, address: int, indices: IntArray, keys: IntArray, observations: Float32Array
) -> None:
    """Start the episodes `indices` of a state on `keys` as copies of a template, and write `observations`."""
    _, regimes, _, ends, features, _, first_cursors, first_accounts = read_state(template_address)
    _, _, _, _, _, _, cursors, accounts = read_state(address)
    for row, index in enumerate(indices):
        cursors[index], accounts[index] = first_cursors[0], first_accounts[0]
        cursors[index].key = keys[row]
        update_segment(cursors[index], regimes, 0)
        _write_outcome(observations[row], 0.0, 0.0, 0.0, accounts[index], 0)
        _write_context(observations[row], accounts[index].context_start, features, ends, cursors[index], 0)


class BudgetEpisode(Episode):
    """An episode of `CoalitionBudget-v0`. Its regrets are against the fluid optimum of its own horizon."""

    def __init__(self, market: BudgetMarket, horizon: int) -> None:
        super().__init__(market, horizon)
        self.optimum = market.compute_optimum(market.compute_phase_shares(horizon))
        regrets, values = market.compute_regrets(self.optimum.multiplier)
        self.best_sizes = regrets.argmin(axis=-1)
        """The smallest size without regret, by phase and row of regrets."""
        arrays = market.auctions.arrays
        self.arrays = arrays.to_episode_arrays(horizon)._replace(regrets=np.roll(regrets, -1, axis=-1)[None])
        self.features, self.values = arrays.observed_features, values[None]
        self._action_set, self.schema = EnvShape.from_markets(get_interface(BUDGET_ID), market)
        self._max_size, self._width = market.max_size, self.schema.width
        budget = np.clip(market.budget_per_auction * horizon, 1e-300, 1e300)
        account = budget, 0.0, self.optimum.multiplier, 0.0, horizon, self.schema.numeric_context.start, False
        self.cursors, self.accounts = create_cursors(self.arrays, [0]), np.array([account], ACCOUNT)
        constants = *self.arrays, self.features, self.values
        self.state = ArrayPack(*constants, self.cursors, self.accounts)
        self.template = ArrayPack(*constants, self.cursors.copy(), self.accounts.copy())
        """`state` before the first auction."""

    @override
    def start(self, key: int) -> Float32Array:
        observations, self.is_terminated = np.zeros((1, self._width), _FLOAT32), False
        indices, keys = np.array([[0], [key]], np.int64)
        _start_episodes.call(self.template.address, self.state.address, indices, keys, observations)
        return observations[0]

    @override
    def step(self, action: Any) -> tuple[Float32Array, float, int, float]:
        if type(action) is not int or not 0 <= action <= self._max_size:
            action = self._action_set.validate(action)
        observation = np.zeros(self._width, _FLOAT32)
        gain, regret, self.is_terminated = _step_single.call(self.state.address, action, observation)
        return observation, gain, action, regret

    @property
    @override
    def terminal_regret(self) -> float:
        return self.accounts["terminal_regret"].item()

    @property
    @override
    def latest_best_size(self) -> int:
        sizes = self.best_sizes[self.cursors["last_phase"].item()]
        return sizes.item(self.latest_segment if len(sizes) > 1 else 0)

    @property
    @override
    def latest_segment(self) -> int:
        return self.cursors["last_segment"].item()


@kernel("i8(i8, i8, i8, i8[::1], Tuple((f4[:, ::1], f8[::1], i8[::1], f8[::1], b1[::1])))")
def _step_rows(address: int, flags: int, step_limit: int, actions: IntArray, results: Any) -> int:
    """Run one auction in each episode, and charge its price.

    Return the number of ended episodes, or −1 with no change if an action is out of range.
    """
    state = _read_batch_state(address)
    tables, regimes, regret_rows, ends, features, values, cursors, accounts, scratch, columns, outcomes = (
        state
    )
    (observations, gains, sizes, regrets, ended), skip_size = results, regret_rows.shape[3]
    row: Any
    for row, size in enumerate(actions):
        columns[row] = size - 1 if 0 < size < skip_size else -1 if size else skip_size - 1
    # `outcomes` is float64, so that a bid less its gain is the exact price.
    arguments = flags, cursors, step_limit, columns, scratch, outcomes, gains, sizes, regrets, ended
    ended_count, stride = (
        _run_auctions(tables, regimes, regret_rows, ends, *arguments),
        np.uint64(len(ends) > 1),
    )
    if ended_count < 0:
        return ended_count
    for row in range(np.uint64(len(cursors))):  # An unsigned index skips the check for negative values.
        if not sizes[row]:  # The episode had already ended.
            continue
        cursor, account, market_index = cursors[row], accounts[row], row * stride
        is_played = sizes[row] < skip_size
        won, bid = outcomes[row, WON_INDEX] * is_played, outcomes[row, BID_INDEX] * is_played
        gains[row] = gain = gains[row] * is_played
        sizes[row] *= is_played
        _charge_price(account, bid - gain, cursor.step, values, ends, market_index)
        _write_outcome(observations[row], won, bid, bid - gain, account, cursor.step)
        if observations.shape[1] > _SEGMENT_OFFSET:
            _write_context(observations[row], account.context_start, features, ends, cursor, market_index)
        if account.is_terminated:
            ended_count += not ended[row]
            regrets[row] += account.terminal_regret
            cursor.step, ended[row] = step_limit, True
    return ended_count


class BudgetBatchEngine(CursorBatchEngine):
    """Many episodes of `CoalitionBudget-v0`: the batched auction of sizes, then the accounting."""

    env_id = BUDGET_ID

    def __init__(self, markets: Any, env_count: int, horizon: int, step_limit: int) -> None:
        super().__init__(markets, env_count, horizon, step_limit)
        self._accounts, self._budgets = np.zeros(env_count, ACCOUNT), np.zeros(env_count)
        self._values = np.zeros((env_count, markets.regime_shape[0])) if markets.is_drawn else np.empty(0)
        self._state: ArrayPack | None = None
        self._full_mask = np.ones(env_count, np.bool_)

    @property
    @override
    def terminated_mask(self) -> BoolArray:
        # Without a lower step limit, every end is a termination. Reading the accounts takes longer.
        return self._full_mask if self.step_limit == self.horizon else self._accounts["is_terminated"]

    @override
    def get_drawn_parameters(self, env_index: int) -> dict[str, Any]:
        return {"budget_per_auction": self._budgets.item(env_index)}

    @override
    def start(self, env_indices: IntArray, keys: IntArray, observations: Float32Array) -> IntArray | int:
        if not self.markets.is_drawn:
            if not self._state:
                episode = BudgetEpisode(self.markets, self.horizon)
                self._template, self._values = episode.template, episode.values
                self._store_markets(env_indices, episode.arrays, episode.features)
                self._state = self._pack_state()
            _start_episodes.call(self._template.address, self._state.address, env_indices, keys, observations)
            return self.markets.auctions.competitors
        competitors = np.empty(len(keys), np.int64)
        for row, (indices, key) in enumerate(zip(env_indices[:, None], keys.tolist(), strict=True)):
            episode = BudgetEpisode(market := self.markets.get_episode_market(key), self.horizon)
            observations[row], competitors[row] = episode.start(key), market.competitors
            self._cursors[indices], self._accounts[indices] = episode.cursors, episode.accounts
            self._values[indices], self._budgets[indices] = episode.values, market.budget_per_auction
            self._store_markets(indices, episode.arrays, episode.features)
        self._state = self._state or self._pack_state()
        return competitors

    def _pack_state(self) -> ArrayPack:
        scratch = self._scratch, np.zeros(self.env_count, np.int64), np.zeros((self.env_count, BID_INDEX + 1))
        return ArrayPack(*self._arrays, self._features, self._values, self._cursors, self._accounts, *scratch)

    @override
    def step(self, actions: Any, results: StepResults, ended_count: int) -> int:
        assert self._state
        sizes, arguments = np.asarray(actions), (self._state.address, self._feature_flags, self.step_limit)
        if sizes.shape == (self.env_count,) and sizes.dtype.kind in "iu":
            ended_count = _step_rows.call(*arguments, np.ascontiguousarray(sizes, np.int64), results)
            if ended_count >= 0:
                return ended_count
        return _step_rows.call(*arguments, self.validate_each(sizes, self._action_set), results)
