"""`Problem`: the record from which every environment form, rollout and command is built."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import numpy as np
from gymnasium import spaces
from numpy.typing import NDArray

from coalition_gym.actions import ActionSet
from coalition_gym.agent.interface import ProblemInterface
from coalition_gym.market.scenarios import Scenario
from coalition_gym.numerics.compiled import BoolArray, Float32Array, FloatArray, IntArray
from coalition_gym.observations import ObservationSchema, ObservedContext


class MarketSource(Protocol):
    """A fixed market, or a distribution from which each episode draws one.

    If its observations have context, it also has those attributes of `ObservedContext` that apply.
    """

    @property
    def max_size(self) -> int:
        """N, the number of campaigns."""

    @property
    def competitors(self) -> int | None:
        """The integer p that agents are given; None if each episode draws its own."""

    @property
    def is_drawn(self) -> bool:
        """Whether each episode draws its own market."""

    @property
    def description(self) -> str:
        """A few words on the distributions."""

    @property
    def title(self) -> str:
        """The description with N and p, for tables and plots."""

    def get_episode_market(self, key: int) -> Any:
        """Return the fixed market of the random stream `key`. It also has `best_size` and `random_regret`."""


class EnvShape(NamedTuple):
    """The actions and observations of a problem on particular markets."""

    action_set: ActionSet
    schema: ObservationSchema

    @classmethod
    def from_markets(cls, interface: ProblemInterface, markets: Any) -> EnvShape:
        """Return the shape of `interface` for the N, context and `shape_parameters` of `markets`."""
        interface, context = interface.bind_shape(markets), ObservedContext.from_attributes(markets)
        return cls(
            interface.make_actions(markets.max_size), interface.make_schema(markets.max_size, *context)
        )

    def make_spaces(self) -> tuple[spaces.Space[Any], spaces.Space[Any]]:
        """Return a new observation space and a new action space."""
        return self.schema.make_space(), self.action_set.make_space()


class Episode(ABC):
    """Runs a problem's auctions on one fixed market. The environment counts the steps.

    Args:
        market: the result of `MarketSource.get_episode_market`.
        horizon: the number of auctions in an episode.
    """

    is_terminated = False
    """Set by `step` to end the episode, and cleared by `start`. Otherwise the horizon truncates it."""

    def __init__(self, market: Any, horizon: int) -> None:
        self.market, self.horizon = market, horizon

    @abstractmethod
    def start(self, key: int) -> Float32Array:
        """Go to the first auction of the random stream `key`, and return the first observation."""

    @abstractmethod
    def step(self, action: Any) -> tuple[Float32Array, float, int, float]:
        """Run one auction, and return a new observation, the reward, the size played and the exact regret.

        An invalid `action` raises a `ValueError` and changes nothing.
        """

    @property
    def terminal_regret(self) -> float:
        """The part of a terminating step's regret that is due to the end, such as auctions not played."""
        return 0.0

    @property
    def latest_best_size(self) -> int:
        """The smallest size without regret in the latest auction."""
        return int(self.market.best_size)

    @property
    def latest_segment(self) -> int:
        """The index of the latest auction's segment."""
        return 0


class StepResults(NamedTuple):
    """One auction in each sub-environment. A sub-environment whose episode had already ended holds zeros."""

    observations: Float32Array
    gains: FloatArray
    sizes: IntArray
    regrets: FloatArray
    ended: BoolArray
    """Whether this auction was the last of its episode."""


class BatchEngine(ABC):
    """Runs `env_count` episodes of a problem together, each exactly as its `Episode` would.

    Args:
        markets: the markets of all sub-environments.
        env_count: the number of sub-environments.
        horizon: the number of auctions that fixes the times of market changes.
        step_limit: the number of auctions after which an episode ends; at most `horizon`.
    """

    def __init__(self, markets: Any, env_count: int, horizon: int, step_limit: int) -> None:
        self.markets, self.env_count, self.horizon, self.step_limit = markets, env_count, horizon, step_limit

    @abstractmethod
    def start(self, env_indices: IntArray, keys: IntArray, observations: Float32Array) -> IntArray | int:
        """Start the sub-environments `env_indices` on the random streams `keys`, and return their p.

        Their first observations are written to the zeroed rows of `observations`.
        """

    @abstractmethod
    def step(self, actions: Any, results: StepResults, ended_count: int) -> int:
        """Validate `actions`, fill in `results`, and return the number of episodes that are now at their end.

        `ended_count` episodes had ended before the call; their actions are ignored.
        """

    def validate_each(self, actions: NDArray[Any], action_set: ActionSet) -> IntArray:
        """Return integer `actions` as int64, with 0 for an ended episode. An error names the index."""
        if actions.shape != (self.env_count,):
            raise ValueError(
                f"actions must have shape ({self.env_count},), one for each sub-environment, "
                f"not {actions.shape}"
            )
        valid_actions = np.zeros(self.env_count, np.int64)
        for env_index in np.flatnonzero(self.steps < self.step_limit):
            try:
                valid_actions[env_index] = action_set.validate(actions[env_index])
            except ValueError as error:
                raise ValueError(f"actions[{env_index}]: {error}") from None
        return valid_actions

    def get_drawn_parameters(self, env_index: int) -> dict[str, Any]:
        """Return the interface's `public_parameters` that the episode of `env_index` has drawn."""
        return {}

    @property
    def terminated_mask(self) -> BoolArray | None:
        """Which of the ended episodes have terminated; None if the problem's episodes are only truncated."""
        return None

    @property
    def latest_segments(self) -> Sequence[int]:
        """The index of the latest auction's segment in each sub-environment."""
        return [0] * self.env_count

    @property
    @abstractmethod
    def steps(self) -> IntArray:
        """The number of auctions that each episode has run; `step_limit` if terminated or not started."""


@dataclass(frozen=True, kw_only=True)
class Problem:
    """Everything that is specific to one environment. Pass it to `register_problem`.

    The optional parts are references of the form "module:attribute", so that they load only when used.

    Attributes:
        interface: the id, the action set and the observation schema.
        arguments: a `TypedDict` of the market's keyword arguments, without `scenario`. Its `MarketArgument`
            metadata tells options, market files and sweeps the kind of each.
        scenarios: the named markets. The first is the default.
        make_market: takes a scenario name, a built market or None, and those keywords.
        market_types: the classes of what `make_market` returns.
        episode_type: the step function and its regret.
        batch_engine_type: a compiled vector step. Without one, vector environments loop over episodes.
        values_argument: the argument that replaces the default scenario's own distributions.
        default_agents: what `compare` runs by default; if empty, every built-in bandit for this id.
        fused_rollout: an `evaluation.rollout.FusedRollout`. Without one, `evaluate` steps the environment.
        view: an `EpisodeView` class. Without one, the environment has no render modes.
        log_buffer: the `envs.log_buffer.LogBuffer` class that turns steps into the rows of a log.
        market_report: what the `market` and `list` commands show.
        suite_support: a market's digest and reward curves, for leaderboard results.
        reference_agent: an agent whose constructor takes the true `market`. Leaderboards do not rank it.
        adviser: the problem's part of `advise`.
        advice_report: the problem's part of the advice report.
    """

    interface: ProblemInterface
    arguments: type
    scenarios: Mapping[str, Scenario]
    make_market: Callable[..., MarketSource]
    market_types: tuple[type, ...]
    episode_type: Callable[[Any, int], Episode]
    batch_engine_type: Callable[[Any, int, int, int], BatchEngine] | None = None
    values_argument: str | None = None
    default_agents: tuple[str, ...] = ()
    fused_rollout: str | None = None
    view: str | None = None
    log_buffer: str = "coalition_gym.envs.log_buffer:AuctionBuffer"
    market_report: str | None = None
    suite_support: str | None = None
    reference_agent: str | None = None
    adviser: str | None = None
    advice_report: str | None = None

    @property
    def env_id(self) -> str:
        """The Gymnasium id."""
        return self.interface.env_id

    @property
    def default_scenario(self) -> str:
        """The name of the scenario that is used when none is given."""
        return next(iter(self.scenarios))

    @property
    def argument_names(self) -> tuple[str, ...]:
        """The names of all market arguments, `scenario` first."""
        return "scenario", *self.arguments.__annotations__

    def merge_scenario_arguments(self, arguments: Mapping[str, Any]) -> dict[str, Any]:
        """Return validated market `arguments`, with the scenario's value for each that is missing or None."""
        overrides = {name: value for name, value in arguments.items() if value is not None}
        scenario = self.scenarios.get(overrides.get("scenario", self.default_scenario))
        return (scenario.arguments if scenario else {}) | overrides
