"""The leaderboard as one HTML file that needs no network."""

import os
import shlex
from collections.abc import Mapping

import jinja2
lazy from matplotlib import colormaps, colors

from coalition_gym.agent import list_bandit_names
from coalition_gym.agent.strings import parse_agent
from coalition_gym.envs.registry import match_problem
from coalition_gym.evaluation.leaderboard import Board, Entry, Suite
from coalition_gym.evaluation.leaderboard.published import get_published_path
from coalition_gym.evaluation.leaderboard.registration import load_agent_summary
from coalition_gym.evaluation.leaderboard.suite import SUITES, derive_seeds
from coalition_gym.observations import ObservedContext
from coalition_gym.report.leaderboard import charts, tables
from coalition_gym.report.markup import write_text
from coalition_gym.report.style import COLOURS

OUR_AGENTS = ("guarded", "pooled", "pooled-bids", "subset-greedy", "paced", "allocation-greedy")
"""The algorithms that this project contributes. Every other built-in agent is a baseline."""
_ORIGINS = {
    "lg": "The paper's Local Greedy.",
    **dict.fromkeys(("gg", "gg-paper", "gg-nu"), "The paper's Greedy Grid."),
    **dict.fromkeys(OUR_AGENTS, "This project's."),
}


def _format_heat_style(value: float) -> str:
    """Return CSS for `value` on a colour-blind-safe ColorBrewer scale: red at −1, white at 0, blue at 1."""
    background = colors.to_hex(colormaps["RdBu"](0.5 + value / 2))
    return f"background:{background};color:{'#fff' if abs(value) > 0.67 else '#000'}"


def _describe_agent(entry: Entry) -> str:
    """Return the origin and the summary. Format 1 stored none, so a built-in agent gets its current one."""
    name = entry.agent.partition("(")[0]
    summary = entry.summary or (
        load_agent_summary(parse_agent(name)) if name in list_bandit_names() else "It has no description."
    )
    return f"{_ORIGINS.get(name, '')} {summary}".strip()


def _format_entry_command(suite: Suite) -> str | None:
    """Return the command that enters my_agent.py in `suite`, or None if only `make_suite` can build that."""
    if suite.is_custom:
        names = [scenario.name for scenario in suite.scenarios[: -1 if suite.market_options else None]]
        known_names = getattr(match_problem(suite.env_id), "scenarios", {})
        if suite.seeds != derive_seeds(len(suite.seeds), suite.salt) or set(names).difference(known_names):
            return None
        options = ["--scenarios", *names] * bool(names) + [*suite.market_options]
        options += ["--seeds", str(len(suite.seeds)), "--horizon", str(suite.horizon)]
    else:
        options = ["--suite", suite.name, "--tier", suite.tier]
    options += [f"--salt={suite.salt}"] * bool(suite.salt)
    agents = ["my_agent.py"] if get_published_path(suite).exists() else ["bandits", "my_agent.py"]
    return shlex.join(["coalition-gym", "leaderboard", *options, "--agents", *agents])


def _describe_problem(suite: Suite) -> dict[str, object]:
    """Return the template variables that depend on the problem of `suite`, which need not be registered."""
    if (problem := match_problem(suite.env_id)) is None:
        return {"actions": None, "parameter_names": (), "observes_winner": False, "scenario_summaries": {}}
    max_size = suite.scenarios[0].max_size
    return {
        "actions": problem.interface.make_actions(max_size),
        "parameter_names": (*ObservedContext._fields, *problem.interface.public_parameters),
        "observes_winner": problem.interface.make_schema(max_size, 0).get_width("winner") > 0,
        "scenario_summaries": {name: scenario.summary for name, scenario in problem.scenarios.items()},
    }


def create_template_environment() -> jinja2.Environment:
    """Return the Jinja environment of the package's page templates, which escapes all variables."""
    return jinja2.Environment(
        loader=jinja2.PackageLoader(__package__, "templates"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )


def save_page(board: Board, path: str | os.PathLike[str], links: Mapping[str, str] | None = None) -> None:
    """Write `board` to `path` as HTML. `links` maps the text of each extra navigation link to its URL."""
    entries = [standing.entry for standing in board.standings]
    scores = [score for group in board.groups for row in group.standings for score in row.scenario_scores]
    page = (
        create_template_environment()
        .get_template("page.html")
        .render(
            _describe_problem(board.suite),
            board=board,
            suite=board.suite,
            suite_dimensions=tables.format_dimensions(board.suite),
            entries=entries,
            agent_indices={entry.name: index for index, entry in enumerate(entries)},
            agent_marks=list(map(tables.get_marks, entries)),
            max_score=max([1.0, *scores]),
            links=links or {},
            colours=COLOURS,
            format_heat_style=_format_heat_style,
            describe_agent=_describe_agent,
            entry_command=_format_entry_command(board.suite),
            is_superseded=board.suite.name in SUITES
            and board.suite.version < SUITES[board.suite.name].version,
            tables=tables,
            charts=charts,
        )
    )
    write_text(page, path)
