"""A frozen model that reads its environment's observations as they are."""

from functools import cached_property
from typing import Any, ClassVar, override

import gymnasium
import numpy as np
from gymnasium.spaces import Box
from gymnasium.wrappers import NormalizeObservation
from numpy.typing import ArrayLike

from coalition_agents.rl._library import ModelAgent, isolate_global_state
from coalition_agents.rl._recurrent import RecurrentNetwork, RecurrentState
from coalition_agents.rl._snapshot import FilePath, Model, ModelSnapshot, list_observation_wrappers
from coalition_agents.rl._window import WINDOW, create_window, push_frame_from_python
from coalition_gym.agent.interface import ALLOCATION_ID, BUDGET_ID
from coalition_gym.agent.protocol import SubsetAgent
from coalition_gym.checks import validate_bool
from coalition_gym.numerics.saved import stable_type


@stable_type("frozen-agent", version=1)
class FrozenAgent(ModelAgent):
    """The base of the agents that get their actions from a trained `policy`, and do not learn."""

    pretrained = True
    saved: ClassVar[tuple[str, ...]] = (
        "policy",
        "deterministic",
        "_exploration_rate",
        "_recurrent_state",
        "_wrapper_names",
    )
    _wrapper_names: tuple[str, ...] = ()

    def _set_policy(self, snapshot: ModelSnapshot, deterministic: bool) -> None:
        action_space = self._action_set.make_space()
        if snapshot.policy.action_space != action_space:
            raise ValueError(
                f"{snapshot.source} has the action space {snapshot.policy.action_space}, "
                f"but the market needs {action_space}"
            )
        self.policy, self.deterministic = snapshot.policy, validate_bool("deterministic", deterministic)
        self._exploration_rate = 0.0 if deterministic else snapshot.exploration_rate or 0.0
        self._recurrent_state: RecurrentState | None = None
        self._wrapper_names = snapshot.wrapper_names

    def validate_observations(self, env: gymnasium.Env[Any, Any]) -> None:
        """Raise `ValueError` if `env` lacks an observation wrapper of the training, or its statistics."""
        wrappers = list_observation_wrappers(env)
        class_names = {cls.__name__ for wrapper in wrappers for cls in type(wrapper).__mro__}
        if missing_names := [name for name in self._wrapper_names if name not in class_names]:
            raise ValueError(
                f"the model was trained under {', '.join(missing_names)}, which this environment lacks: "
                "pass the wrapped training environment as env"
            )
        if any(
            isinstance(wrapper, NormalizeObservation) and wrapper.obs_rms.count < 1 for wrapper in wrappers
        ):
            raise ValueError(
                "the NormalizeObservation of env has no statistics: pass the training environment itself "
                "as env, or assign its obs_rms"
            )

    @cached_property
    def _recurrent_network(self) -> RecurrentNetwork | None:
        return RecurrentNetwork(self.policy) if RecurrentNetwork.can_represent(self.policy) else None

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_recurrent_network"}

    def _predict_action(self, observation: Any) -> Any:
        if network := self._recurrent_network:
            logits, self._recurrent_state = network.compute_logits(observation, self._recurrent_state)
            # Adding Gumbel noise to the logits draws from their softmax.
            return (logits if self.deterministic else logits + self.rng.gumbel(size=len(logits))).argmax()
        with isolate_global_state(self.rng):
            action, self._recurrent_state = self.policy.predict(
                observation, self._recurrent_state, deterministic=self.deterministic
            )
        is_exploring = self.rng.random() < self._exploration_rate  # Only with discrete actions.
        action_space: Any = self.policy.action_space
        return self.rng.integers(action_space.n) if is_exploring else action[()]


@stable_type("model-player", version=1)
class ModelPlayer(FrozenAgent):
    """`SavedModel` for observations that your own wrappers make: `act` passes them on to the model.

    It takes the arguments of `SavedModel`, except `observed_segments` and `scale`.
    """

    needs_rewards = needs_competitors = needs_scale = False
    saved: ClassVar[tuple[str, ...]] = ("_source", "_observation_shape", "_window", "_is_new_frame")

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
    ) -> None:
        super().__init__(max_size, competitors, seed)
        snapshot = ModelSnapshot.from_arguments(path, model, vec_normalize, frame_stack)
        self._set_policy(snapshot, deterministic)
        self._source, self._window, self._is_new_frame = snapshot.source, None, False
        shape, frame_count = self.policy.observation_space.shape, snapshot.frame_count or 1
        if frame_count > 1 or snapshot.normalization is not None:
            if shape is None or len(shape) != 1 or shape[0] % frame_count:
                raise ValueError(
                    f"{self._source} must read a flat stack of {frame_count} frames, not the shape {shape}"
                )
            shape = (shape[0] // frame_count,)
            self._window = create_window(frame_count, shape[0], snapshot.normalization)
        self._observation_shape = shape

    @override
    def validate_observations(self, env: gymnasium.Env[Any, Any]) -> None:
        space, env_space = self.policy.observation_space, env.observation_space
        self._validate_shape(env_space.shape)
        super().validate_observations(env)
        if isinstance(space, Box) and isinstance(env_space, Box):
            bounds, env_bounds = ((float(box.low.min()), float(box.high.max())) for box in (space, env_space))
            if bounds != env_bounds:
                raise ValueError(
                    f"{self._source} reads observations with the bounds {bounds}, not {env_bounds}: "
                    "pass an env with the wrappers that it was trained under"
                )

    def _validate_shape(self, shape: tuple[int, ...] | None) -> None:
        if self._observation_shape not in (None, shape):
            raise ValueError(
                f"{self._source} reads observations of shape {self._observation_shape}, not {shape}: "
                "run it under the wrappers that it was trained under, or pass its frame_stack"
            )

    @override
    def act(self, observation: ArrayLike | None = None) -> Any:
        self._validate_shape(np.shape(observation))  # type: ignore[arg-type]
        if self._window is not None:
            push_frame_from_python.call(self._window, np.array(observation, np.float64), self._is_new_frame)
            observation, self._is_new_frame = WINDOW(self._window).inputs.astype(np.float32), False
        return self._predict_action(observation)

    @override
    def update(self, action: ArrayLike, observation: ArrayLike, reward: float) -> None:
        self._is_new_frame = True


@stable_type("subset-model-player", version=1)
class SubsetModelPlayer(ModelPlayer, SubsetAgent):
    """`SavedModel` for `CoalitionSubset-v0`."""


@stable_type("budget-model-player", version=1)
class BudgetModelPlayer(ModelPlayer):
    """`SavedModel` for `CoalitionBudget-v0`."""

    env_id = BUDGET_ID


@stable_type("allocation-model-player", version=1)
class AllocationModelPlayer(ModelPlayer):
    """`SavedModel` for `CoalitionAllocation-v0`, whose number of auctions is `auction_count`."""

    env_id = ALLOCATION_ID
    saved = ("auction_count",)

    def __init__(self, max_size: int, *, auction_count: int, **arguments: Any) -> None:
        self.auction_count = auction_count
        super().__init__(max_size, **arguments)
