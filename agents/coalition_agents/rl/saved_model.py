"""A model that was trained elsewhere, as an agent that no longer learns."""

from typing import Any, ClassVar, override

import numpy as np
from gymnasium import spaces

from coalition_agents._arms import ARMS, ArmsAgent
from coalition_agents.rl._network import NETWORK, Perceptron, choose_action, get_inputs
from coalition_agents.rl._snapshot import OUTCOME_WIDTH, FilePath, InputFormat, Model, ModelSnapshot
from coalition_agents.rl._window import WINDOW, Normalization, create_window, push_frame
from coalition_agents.rl.model_player import (
    AllocationModelPlayer,
    BudgetModelPlayer,
    FrozenAgent,
    ModelPlayer,
    SubsetModelPlayer,
)
from coalition_gym.agent.interface import AUCTION_ID, get_interface
from coalition_gym.estimator.history_summary import FEATURES, create_memories, update_memory
from coalition_gym.evaluation.compiled_agent import NO_AUCTION, RECONSIDER, policy
from coalition_gym.numerics.compiled import FloatArray
from coalition_gym.numerics.saved import stable_type
from coalition_gym.observations import BID_INDEX, WON_INDEX, ObservedContext

_STATE = ARMS.extend_fields("segment torch_action feature_count frame_offset window_offset network_offset")
"""The history summary's memory, the next auction's features and phase, the frame, the window and the network
follow. If the network is empty, `torch_action` is the action that `reconsider` has just chosen."""
_MEMORY_OFFSET = _STATE.get_state_length()
_CONTEXT_OFFSET = _MEMORY_OFFSET + create_memories(1, [1]).size
_FRAME_OFFSET_INDEX = _STATE.fields["frame_offset"].offset


@policy
def _rule(state: FloatArray, action: int, won: bool, bid: float, gain: float) -> int:
    fields = _STATE(state)
    memory, frame = state[_MEMORY_OFFSET:], state[int(fields.frame_offset) : int(fields.window_offset)]
    window, network = state[int(fields.window_offset) :], state[int(fields.network_offset) :]
    feature_count = fields.feature_count
    if action != NO_AUCTION and feature_count > OUTCOME_WIDTH:
        update_memory(memory, action + 1, won, bid, gain)
    elif action != NO_AUCTION:
        memory[WON_INDEX], memory[BID_INDEX] = won, bid
    for index in range(len(frame)):
        frame[index] = memory[index] if index < feature_count else index - feature_count == fields.segment
    context = state[_CONTEXT_OFFSET : int(fields.frame_offset)]
    for index in range(len(context)):
        frame[len(frame) - len(context) + index] = context[index]
    push_frame(window, frame, action != NO_AUCTION)
    if len(network) == 0:
        torch_action, fields.torch_action = fields.torch_action, RECONSIDER
        return int(torch_action)
    inputs, window_inputs = get_inputs(network), WINDOW(window).inputs
    for index in range(len(inputs)):
        inputs[index] = window_inputs[index]
    return choose_action(network, state)


def _infer_input_format(snapshot: ModelSnapshot, context: ObservedContext) -> tuple[InputFormat | None, int]:
    """Return the input format of `snapshot`, and the number of features and phase entries that end a frame.

    Those entries have their own bounds, which identify the format.
    """
    schema, space = get_interface(AUCTION_ID).make_schema(1, *context), snapshot.policy.observation_space
    context_width = context.observed_features + 2 * context.observe_phase
    if context_width and isinstance(space, spaces.Box):
        for feature_count in (len(FEATURES), OUTCOME_WIDTH):
            frame_low = np.append(np.zeros(feature_count), schema.make_space().low[schema.context])
            frame_count = space.low.size // len(frame_low)
            if np.array_equal(space.low, np.repeat(frame_low, frame_count)):  # As in `VecFrameStack`.
                return InputFormat(frame_count, feature_count, context.observed_segments), context_width
    return snapshot.infer_input_format(context.observed_segments), 0


@stable_type("saved-model", version=1)
class SavedModel(FrozenAgent, ArmsAgent):
    """Your own Stable-Baselines3 model, frozen; needs path.

    Loading runs code pickled in the file, so load only files that you trust.

    Args:
        max_size: N, which must equal the model's number of actions.
        competitors: p, required only by a model that reads the history summary.
        seed: the seed of the random draws, if `deterministic` is False.
        path: the file of `model.save`, for any algorithm, on the plain observation or the history summary.
        deterministic: play the model's best action, rather than draw one as it did in training.
        vec_normalize: the file of `VecNormalize.save`, if the model was trained under that wrapper.
        frame_stack: `VecFrameStack`'s `n_stack`, if it cannot be inferred from the file.
        model: a model in memory, instead of `path`. Its environment gives the previous two arguments.
        observed_segments: the width of the observation's segment one-hot.
        observed_features: the number of the observation's features.
        observe_phase: whether the observation ends with the phase.
        scale: the largest possible value, in the unit of the bids and rewards.
    """

    rule = _rule
    layout = _STATE
    segment_state_index = _STATE.fields["segment"].offset
    saved: ClassVar[tuple[str, ...]] = ("needs_rewards", "_env_segment_count", "_input_format")
    _env_segment_count = 0

    def __init__(
        self,
        max_size: int,
        competitors: int | None = None,
        seed: int | None = None,
        path: FilePath | None = None,
        deterministic: bool = True,
        vec_normalize: FilePath | None = None,
        *,
        frame_stack: int | None = None,
        model: Model | ModelSnapshot | None = None,
        observed_segments: int = 0,
        observed_features: int = 0,
        observe_phase: bool = False,
        scale: float = 1.0,
    ) -> None:
        super().__init__(max_size, competitors, seed, scale=scale)
        snapshot = ModelSnapshot.from_arguments(path, model, vec_normalize, frame_stack)
        self._set_policy(snapshot, deterministic)
        self.set_observed_context(observed_segments or None, observed_features, observe_phase)
        context = ObservedContext(observed_segments, observed_features, observe_phase)
        input_format, context_width = _infer_input_format(snapshot, context)
        if input_format is None:
            raise ValueError(
                f"{snapshot.source} reads observations of shape {self.policy.observation_space.shape} that "
                f"are neither the environment's nor the history summary's {len(FEATURES)} features. "
                "For your own wrappers, use coalition_agents.rl:ModelPlayer"
            )
        if input_format.segment_count not in (0, observed_segments):
            raise ValueError(
                f"{snapshot.source} reads a one-hot of {input_format.segment_count} segments, but the market "
                f"shows {observed_segments}. If it was trained under VecFrameStack, pass frame_stack"
            )
        self._input_format, self._env_segment_count = input_format, observed_segments
        self.needs_rewards = input_format.feature_count > OUTCOME_WIDTH
        if self.needs_rewards and self.competitors is None:
            raise ValueError("competitors must be given for a model that reads the history summary, not None")
        network = np.zeros(0)
        if perceptron := Perceptron.from_policy(self.policy):
            network = perceptron.create_network()
            NETWORK(network).exploration_rate = self._exploration_rate
            NETWORK(network).is_stochastic = not deterministic and snapshot.exploration_rate is None
        self._initialize_state(snapshot.normalization, network, context_width)

    def _initialize_state(
        self, normalization: Normalization | None, network: FloatArray, context_width: int
    ) -> None:
        frame_count, feature_count, segment_count = self._input_format
        memory = create_memories(self.max_size, [self.competitors or 1])[0]
        memory = np.append(memory, np.zeros(context_width))
        frame = np.zeros(feature_count + segment_count + context_width)
        window = create_window(frame_count, len(frame), normalization)
        self.state = np.concatenate([self.state, memory, frame, window, network])
        fields = _STATE(self.state)
        fields.torch_action, fields.feature_count = RECONSIDER, feature_count
        offsets = _MEMORY_OFFSET + np.cumsum([len(memory), len(frame), len(window)])
        fields.frame_offset, fields.window_offset, fields.network_offset = offsets

    @property
    @override
    def feature_state_index(self) -> int:  # type: ignore[override]
        return _CONTEXT_OFFSET if self.state.item(_FRAME_OFFSET_INDEX) > _CONTEXT_OFFSET else -1

    @classmethod
    @override
    def get_class_for_env(cls, env_id: str | None) -> Any:
        players = SubsetModelPlayer, BudgetModelPlayer, AllocationModelPlayer
        return next((player for player in players if player.env_id == env_id), cls)

    @staticmethod
    def make_model_factory(model: Model) -> FrozenAgentFactory:
        """Return a factory of agents that play as `model` does now."""
        return FrozenAgentFactory(model)

    @override
    def reconsider(self) -> None:
        """Get the action from torch, for a policy that the compiled network cannot represent."""
        fields = _STATE(self.state)
        inputs = WINDOW(self.state[int(fields.window_offset) :]).inputs
        fields.torch_action = self._predict_action(inputs.astype(np.float32))

    @override
    def _enter_context(self, observation: Any) -> bool:
        frame_count, feature_count, segment_count = self._input_format
        context_width = int(self.state.item(_FRAME_OFFSET_INDEX)) - _CONTEXT_OFFSET
        stack_width = frame_count * (feature_count + segment_count + context_width)
        env_width = (
            OUTCOME_WIDTH + self._env_segment_count + self._observed_features + 2 * self._observe_phase
        )
        if frame_count > 1 and env_width != len(observation) == stack_width:
            raise ValueError(
                f"observation is a stack of {frame_count} frames, but a saved model stacks observations "
                "for itself: run it without the stacking wrapper"
            )
        # The context fields come last, also in a history summary.
        return segment_count + context_width > 0 and super()._enter_context(observation[-env_width:])


class FrozenAgentFactory:
    """Builds agents from a snapshot of `model`, a Stable-Baselines3 model in memory."""

    pretrained = True

    def __init__(self, model: Model) -> None:
        self.__name__ = f"trained {type(model).__name__}"
        self._snapshot = ModelSnapshot.from_arguments(None, model)

    def __call__(
        self,
        max_size: int,
        competitors: int | None = None,
        seed: int | None = None,
        observed_segments: int = 0,
        deterministic: bool = True,
        *,
        observed_features: int = 0,
        observe_phase: bool = False,
        env: object = None,
    ) -> FrozenAgent:
        """Return an agent of the class that fits the model and `env`. Other arguments are `SavedModel`'s."""
        arguments: dict[str, Any] = {"competitors": competitors, "seed": seed}
        arguments |= {"deterministic": deterministic, "model": self._snapshot}
        if isinstance(self._snapshot.policy.action_space, spaces.MultiBinary):
            return SubsetModelPlayer(max_size, **arguments)
        if (agent_class := SavedModel.get_class_for_env(getattr(env, "env_id", None))) is not SavedModel:
            shape = {name: getattr(env, name) for name in get_interface(agent_class.env_id).shape_parameters}
            return agent_class(max_size, **shape, **arguments)
        context = ObservedContext(observed_segments, observed_features, observe_phase)
        if _infer_input_format(self._snapshot, context)[0] is None:
            return ModelPlayer(max_size, **arguments)
        return SavedModel(max_size, **context._asdict(), **arguments)
