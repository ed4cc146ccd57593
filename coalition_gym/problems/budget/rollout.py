"""The fused rollout of `CoalitionBudget-v0`: auctions and a compiled agent's rule in one kernel."""

from collections.abc import Callable

import numpy as np

from coalition_gym.agent.protocol import AgentProtocol
from coalition_gym.evaluation.compiled_agent import POLICY_ARGUMENT, CompiledAgent
from coalition_gym.evaluation.rollout import ROLLOUT_TOTALS, extend_last_checkpoint
from coalition_gym.market.episode import write_cursor_context
from coalition_gym.numerics.compiled import (
    Float32Array,
    FloatArray,
    IntArray,
    KernelFunction,
    RecordArray,
    kernel,
)
from coalition_gym.observations import BID_INDEX, PRICE_INDEX, WON_INDEX
from coalition_gym.problems.budget.engine import BudgetEpisode, read_state, step_budget
from coalition_gym.problems.budget.market import BudgetMarket


def prepare_rollout(
    agent: AgentProtocol, market: BudgetMarket, key: int, records: RecordArray
) -> Callable[[], None] | None:
    """The problem's `FusedRollout`. It serves a `CompiledAgent` whose rule alone decides its actions."""
    if not isinstance(agent, CompiledAgent):
        return None
    episode, totals = BudgetEpisode(market, int(records["step"][-1])), np.zeros(1, ROLLOUT_TOTALS)
    if not agent.can_fuse(market.max_size, episode.schema):
        return None
    observation = episode.start(key)
    arguments = episode.state.address, episode.best_sizes, observation.copy(), totals, records
    advance, _ = _advance.call, agent.rule.call  # Reading `call` compiles, which must not be timed.

    def run() -> None:
        agent.run_fused(
            lambda *rule_arguments: advance(*rule_arguments, agent.get_outcome_state(), *arguments),
            observation,
            episode.schema,
            lambda: episode.accounts["is_terminated"].item(),
        )
        extend_last_checkpoint(records, totals["checkpoint_index"].item())

    return run


@kernel(
    f"i8({POLICY_ARGUMENT}, f8[::1], i8, i8, f8[::1], i8, f8[::1], i8, i8[:, ::1], f4[::1],"
    " RolloutTotals[::1], Checkpoint[::1])"
)
def _advance(
    rule: KernelFunction,
    state: FloatArray,
    size: int,
    segment_state_index: int,
    feature_state: FloatArray,
    max_steps: int,
    outcome_state: FloatArray,
    episode_address: int,
    best_sizes: IntArray,
    observation: Float32Array,
    totals_array: RecordArray,
    records: RecordArray,
) -> int:
    """Run up to `max_steps` auctions, until termination or a non-action. Return the rule's last result."""
    _, _, regrets, ends, features, _, cursors, accounts = episode_state = read_state(episode_address)
    cursor, account, totals = cursors[0], accounts[0], totals_array[0]
    stop = cursor.step + max_steps
    while cursor.step < stop and not account.is_terminated and 0 <= size < regrets.shape[3]:
        gain, regret = step_budget(episode_state, size, observation)
        totals.regret += regret
        totals.reward += gain
        record = records[totals.checkpoint_index]
        if cursor.step == record.step or account.is_terminated:
            record.regret, record.reward, record.size = totals.regret, totals.reward, size
            record.last_regret = regret - account.terminal_regret
            record.best_size = best_sizes[cursor.last_phase, cursor.last_segment * (best_sizes.shape[1] > 1)]
            totals.checkpoint_index += 1
        for index in range(len(outcome_state)):
            outcome_state[index] = observation[PRICE_INDEX + index]
        if segment_state_index >= 0:
            state[segment_state_index] = cursor.segment
        if len(feature_state):
            write_cursor_context(feature_state, 0, features, ends, cursor, 0)
        size = rule(state, size, observation[WON_INDEX] > 0, np.float64(observation[BID_INDEX]), gain)
    return size
