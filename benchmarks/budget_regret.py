"""Paced Greedy against its targets: regret beside the baselines, pacing, and speed.

    python benchmarks/budget_regret.py [--seeds 100] [--cycle-seeds 20] [--ppo-seeds 5] [--first-seed 0]

To tune, pass `--first-seed 10000`. The exit status is 1 if a target is missed.
"""

import argparse
import inspect
import runpy
import sys
import time
from functools import partial
from pathlib import Path

import numpy as np
from scipy.stats import gmean

from coalition_gym import evaluate, make_agent
from coalition_gym.agent.interface import AUCTION_ID, BUDGET_ID
from coalition_gym.agent.registry import find_factory
from coalition_gym.envs.interface import get_first_key
from coalition_gym.evaluation.rollout import run_episode
from coalition_gym.problems.budget.market import BudgetMarket
from coalition_gym.problems.budget.scenarios import make_budget_market
from timing import BenchmarkReport

HORIZON, PERIOD_COUNT = 100_000, 20
BASELINES = "ucb-bwk", "primal-dual-bwk", "dual-osub", "throttled"
MIN_LOSS = 0.01
"""The floor of a loss in a geometric mean, in percent: about that of an agent that is told the market."""


def run_markets(name, scenario, seeds, budget_ratio=None, **arguments):
    """Yield the market, the percent of the fluid optimum lost, and the final agent, for each of `seeds`.

    `budget_ratio` replaces the drawn budget by that multiple of the best spend without one.
    """
    markets = make_budget_market(scenario)
    for seed in seeds:
        market = markets.get_episode_market(get_first_key(seed))
        if budget_ratio:
            best_spend = BudgetMarket(market.auctions, np.inf).best_spend
            market = BudgetMarket(market.auctions, budget_ratio * best_spend)
        horizon = PERIOD_COUNT * market.period if market.period else HORIZON
        public = {"budget_per_auction": market.budget_per_auction, "observe_phase": market.observe_phase}
        agent = make_agent(
            name,
            market.max_size,
            market.competitors,
            seed,
            env_id=BUDGET_ID,
            horizon=horizon,
            **public | arguments,
        )
        yield (
            market,
            100 * run_episode(agent, market, seed, horizon).regret[-1] / market.best_total(horizon),
            agent,
        )


def measure_losses(name, scenario, seeds, **arguments):
    """Return the percent of the fluid optimum that the agent `name` loses on each of `seeds`."""
    return np.array([loss for _, loss, _ in run_markets(name, scenario, seeds, **arguments)])


def compute_mean_loss(losses):
    """Return the geometric mean of `losses`, each at least `MIN_LOSS`."""
    return gmean(np.maximum(losses, MIN_LOSS))


def report_stationary(report, seeds, ppo_seed_count):
    """Report the targets of `random-budget` on `seeds`."""
    report.start_section(f"`random-budget`: the optimum lost in geometric mean, {len(seeds)} markets")
    rows = [
        (loss, market.best_multiplier, *agent.get_outcome_state()[1:])
        for market, loss, agent in run_markets("paced", "random-budget", seeds)
    ]
    losses, multipliers, budgets_left, times_left = np.array(rows).T
    label = f"paced (mean {losses.mean():.2f}%, worst {losses.max():.2f}%)"
    report.add_value(label, compute_mean_loss(losses), "%", maximum=0.3)
    for name in (*BASELINES, "ppo") if ppo_seed_count else BASELINES:
        count = ppo_seed_count if name == "ppo" else len(seeds)
        loss = compute_mean_loss(measure_losses(name, "random-budget", seeds[:count]))
        label = f"{name} ({loss:.2f}%, {count} markets) over paced"
        report.add_value(label, loss / compute_mean_loss(losses[:count]), "×", minimum=5)
    label = f"the least of {np.count_nonzero(multipliers)} binding budgets"
    report.add_value(f"{label}: spent", 100 - 100 * budgets_left[multipliers > 0].max(), "%", minimum=99)
    report.add_value(f"{label}: lasted", 100 - 100 * times_left[multipliers > 0].max(), "%", minimum=99)


def report_boundary(report, seeds):
    """Report the spend of budgets that barely bind, and what that policy costs where they are loose."""
    report.start_section(f"Budgets as multiples of the best spend without one, {len(seeds)} markets")
    for ratio in (0.99, 1.15, 1000):
        runs = run_markets("paced", "random-budget", seeds, ratio)
        losses, budgets_left = np.array([(loss, agent.get_outcome_state()[1]) for _, loss, agent in runs]).T
        report.add_value(f"{ratio}: the mean lost", losses.mean(), "%")
        if ratio < 1:
            label = f"{ratio}: runs that spent under 99% (the least {1 - budgets_left.max():.1%})"
            report.add_value(label, np.count_nonzero(budgets_left > 0.01), "", maximum=0)


def report_cycles(report, seeds):
    """Report the targets of `random-budget-cycle` on `seeds`."""
    report.start_section(
        f"`random-budget-cycle`: the mean lost in {PERIOD_COUNT} periods, {len(seeds)} markets"
    )
    rows = [
        (loss, 100 - 100 * market.compute_even_reward() / market.best_reward)
        for market, loss, _ in run_markets("paced", "random-budget-cycle", seeds)
    ]
    losses, even_losses = np.array(rows).T
    report.add_value(f"paced (worst {losses.max():.2f}%)", losses.mean(), "%", maximum=3)
    report.add_value("an oracle that spends evenly", even_losses.mean(), "%")
    label = f"markets where paced is behind it, of {np.count_nonzero(even_losses > 5)} where it loses over 5%"
    report.add_value(label, np.count_nonzero((even_losses > 5) & (losses >= even_losses)), "", maximum=0)
    for name in BASELINES[:-1]:
        report.add_value(name, measure_losses(name, "random-budget-cycle", seeds).mean(), "%")


def measure_rate(agent, seeds, horizon, env=BUDGET_ID, **market):
    """Return the auctions per CPU second of `evaluate`, after a run that compiles."""
    run = partial(evaluate, agent, env=env, **market)
    run(1, 1000, 1)
    start_time = time.process_time()
    run(seeds, horizon, 1)
    return seeds * horizon / (time.process_time() - start_time)


def report_speed(report):
    """Report the speed of Paced Greedy, and of the baselines beside their NumPy versions."""
    report.start_section("Auctions per CPU second of `evaluate`")
    for seed_count, horizon in ((4, HORIZON), (1, 10 * HORIZON)):
        rate = measure_rate("paced", seed_count, horizon)
        report.add_value(f"paced, T = {horizon:,}", rate, "/s", minimum=500_000)
        guarded_rate = measure_rate("guarded", seed_count, horizon, env=AUCTION_ID, values="beta(2, 5)")
        report.add_value("guarded on that market, without the budget", guarded_rate, "/s")
    report.add_value("throttled", measure_rate("throttled", 2, HORIZON), "/s")
    for name, reference in runpy.run_path(Path(__file__).parents[1] / "tests/reference_budget_agents.py")[
        "REFERENCES"
    ].items():
        parameters = inspect.signature(find_factory(name)).parameters
        defaults = {
            key: parameters[key].default for key in parameters.keys() & {"arm_count", "exploration", "step"}
        }
        reference_rate = measure_rate(partial(reference, **defaults), 1, 10_000)
        report.add_ratio(name, measure_rate(name, 5, HORIZON), "NumPy", reference_rate, minimum=20)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=100)
    parser.add_argument("--cycle-seeds", type=int, default=20)
    parser.add_argument("--ppo-seeds", type=int, default=5, help="the first ones of those seeds")
    parser.add_argument("--first-seed", type=int, default=0)
    options, report = parser.parse_args(), BenchmarkReport()
    if options.seeds:
        report_stationary(
            report, range(options.first_seed, options.first_seed + options.seeds), options.ppo_seeds
        )
        report_boundary(report, range(options.first_seed, options.first_seed + min(options.seeds, 40)))
    if options.cycle_seeds:
        report_cycles(report, range(options.first_seed, options.first_seed + options.cycle_seeds))
    report_speed(report)
    sys.exit(bool(report.missed_targets))


if __name__ == "__main__":
    main()
