"""Calibration of advice and policy values on simulated production logs. A missed target gives exit status 1.

python benchmarks/advice_production.py [--logs 60] [--first-seed 600] [--parts kinds large values segments]

Settings were tuned on seeds below 600 and from 10,000 up.
"""

import itertools
from collections import defaultdict
from collections.abc import Iterator

import numpy as np
import pandas as pd

import coalition_gym
from calibration import ERROR, Record, compute_percent, list_percents, print_table, run_parts
from coalition_gym.advice.results import BaseAdvice
from coalition_gym.advice.segmentation import divide_log
from coalition_gym.tables import Labels
from production_logs import (
    DEVICES,
    MAX_SIZE,
    SIZES,
    SimulatedLog,
    Traits,
    simulate_ended_campaigns,
    simulate_log,
)
from timing import BenchmarkReport

SEASON, EVERYTHING = ("season",), ("device", "pctr", "season", "user")
KINDS = {
    "randomised": Traits(),
    "size by device": Traits("device"),
    "size by pctr": Traits("pctr"),
    "size by a noisy score": Traits("score"),
    "size by hour": Traits("hour", context=SEASON),
    "size by weekend": Traits("weekend", context=SEASON, days=14),
    "no exploration": Traits("pctr", exploration=0.0),
    "size by day": Traits("day", context=("season", "day"), days=14),
    "size by user": Traits("user", context=("user",)),
    "season, one week": Traits(context=SEASON),
    "season, two days": Traits(context=SEASON, days=2),
    "season and a change": Traits(context=SEASON, days=14, change_at=0.55),
    "late prices": Traits(context=SEASON, late_share=0.15),
    "first price": Traits(first_price_share=0.5),
    "first price, with values": Traits(first_price_share=0.5, has_value=True),
    "budgets": Traits(has_budgets=True),
    "together": Traits("score", context=EVERYTHING, late_share=0.1, first_price_share=0.3, has_value=True),
    "together, by user": Traits(
        "device", 0.3, True, context=EVERYTHING, late_share=0.1, first_price_share=0.3, has_value=True
    ),
}
CONFOUNDED_KINDS = [name for name in KINDS if name.startswith("size by")][:5]
HARD_KINDS = ["size by weekend", "size by day", "size by user", "season, two days", "season and a change"]
SEGMENT_KINDS = [
    ("randomised", ["publisher"]),
    ("randomised", ["device"]),
    ("size by pctr", ["pctr"]),
    ("size by pctr", ["device", "publisher"]),
    ("size by device", ["device", "publisher"]),
]
COVERAGE = "the interval holds"


def convert_to_log(log: SimulatedLog) -> coalition_gym.AuctionLog:
    """Return the columns of `log` as an `AuctionLog`, with every other column as context."""
    columns = dict(log.columns)
    outcomes = [columns.pop(name) for name in ("size", "won", "winning_bid", "price")]
    columns["device"] = Labels(DEVICES.searchsorted(columns["device"]).astype(np.int32), tuple(DEVICES))
    return coalition_gym.AuctionLog.from_arrays(*outcomes, time=columns.pop("timestamp"), context=columns)


def make_record(advice: BaseAdvice, loss: float, interval: tuple[float, float], truth: float) -> Record:
    """Return the metrics of `advice`, given its relative `loss` and its `interval` for `truth`."""
    return {
        "confident": advice.confident,
        ERROR: loss > 0.05 if advice.confident else np.nan,
        COVERAGE: interval[0] <= truth <= interval[1] if advice.has_intervals else np.nan,
        "within 2%": loss <= 0.02,
        "within 3%": loss <= 0.03,
        "change reported": bool(advice.change),
        "adjusted for a consequence": bool({"clicks", "revenue", "elapsed"} & set(advice.adjusted_for)),
    }


def score_advice(log: SimulatedLog) -> Record:
    """Return the metrics of the advice on `log`. The interval is that of the gain over the logged policy."""
    advice, rewards = coalition_gym.advise(convert_to_log(log), max_size=MAX_SIZE), log.rewards
    reward = rewards[advice.recommended_size - 1]
    gain = reward - log.compute_policy_value(log.columns["size"])
    return make_record(advice, 1 - reward / rewards.max(), advice.expected_gain_interval, gain)


def score_ended_campaigns(row_count: int, seed: int) -> Record:
    """Return the metrics of the advice on a log in which two campaigns ended. Recommending one loses all."""
    columns, rewards = simulate_ended_campaigns(row_count, seed)
    advice = coalition_gym.advise(pd.DataFrame(columns))
    reward = rewards.get(frozenset(advice.recommended_subset), 0)
    return make_record(advice, 1 - reward / max(rewards.values()), advice.recommended_reward_interval, reward)


def simulate_kind(kind: str, row_count: int, seed: int) -> SimulatedLog:
    """Return a log of `kind`. It has a propensity column if `seed` is odd."""
    traits = KINDS[kind]._replace(has_propensity=seed % 2 == 1)
    return simulate_log(traits, row_count, [seed, list(KINDS).index(kind)])


def check_kinds(report: BenchmarkReport, seeds: range) -> None:
    """Score logs of 50,000 rows of each kind, and three times as many of `HARD_KINDS`."""

    def iterate_groups() -> Iterator[tuple[str, list[Record]]]:
        for kind in KINDS:
            kind_seeds = range(seeds.start, seeds.start + len(seeds) * (3 if kind in HARD_KINDS else 1))
            yield kind, [score_advice(simulate_kind(kind, 50_000, seed)) for seed in kind_seeds]
        yield "ended campaigns", [score_ended_campaigns(30_000, seed) for seed in seeds]

    groups = print_table("50,000 rows", iterate_groups())
    seasonal = [
        record
        for kind, traits in KINDS.items()
        if "season" in traits.context and traits.change_at == 1
        for record in groups[kind]
    ]
    report.start_section("Logs of each kind")
    report.add_value(
        "confident logs over 5% off, worst kind", max(list_percents(groups, ERROR)), "%", maximum=2
    )
    report.add_value("intervals hold, worst kind", min(list_percents(groups, COVERAGE)), "%", minimum=90)
    label = f"false changes in {len(seasonal):,} seasonal logs"
    report.add_value(label, compute_percent(seasonal, "change reported"), "%", maximum=2)


def check_large_logs(report: BenchmarkReport, seeds: range) -> None:
    """Score confounded logs of 200,000 rows, with and without their propensity column."""
    logged, estimated = [], []
    for seed in seeds:
        traits = KINDS[CONFOUNDED_KINDS[seed % len(CONFOUNDED_KINDS)]]._replace(has_propensity=True)
        logged.append(score_advice(log := simulate_log(traits, 200_000, seed)))
        del log.columns["propensity"]
        estimated.append(score_advice(log))
    print_table("200,000 rows", [("with propensities", logged), ("without", estimated)])
    report.start_section("Large logs")
    report.add_value("within 2%, with propensities", compute_percent(logged, "within 2%"), "%", minimum=90)
    report.add_value("within 3%, without", compute_percent(estimated, "within 3%"), "%", minimum=90)


def score_policy_values(kind: str, seed: int) -> Iterator[Record]:
    """Yield the metrics of one size, a size by device and a size by pctr, on a log of 200,000 rows."""
    log, rng = simulate_kind(kind, 200_000, seed), np.random.default_rng(seed)
    auction_log = convert_to_log(log)
    for sizes in (
        np.full(200_000, rng.choice(SIZES)),
        np.where(log.columns["device"] == "mobile", *rng.choice(SIZES, 2)),
        np.where(log.columns["pctr"] > 0.002, *rng.integers(1, MAX_SIZE + 1, 2)),
    ):
        estimate = coalition_gym.estimate_policy_value(auction_log, sizes)
        value, (low, high) = log.compute_policy_value(sizes), estimate.interval
        error = abs(estimate.value / value - 1)
        yield {"mean error": error, "within 3%": error <= 0.03, COVERAGE: low <= value <= high}


def check_policy_values(report: BenchmarkReport, seeds: range) -> None:
    """Score policy values on randomised and on confounded logs."""

    def iterate_groups() -> Iterator[tuple[str, list[Record]]]:
        for name, kinds in (("randomised", ["randomised"]), ("10% exploration", CONFOUNDED_KINDS)):
            yield name, [row for seed in seeds for row in score_policy_values(kinds[seed % len(kinds)], seed)]

    groups = print_table("policy values", iterate_groups())
    report.start_section("Policy values")
    for name, records in groups.items():
        report.add_value(f"within 3%, {name}", compute_percent(records, "within 3%"), "%", minimum=90)
    report.add_value("intervals hold, worst kind", min(list_percents(groups, COVERAGE)), "%", minimum=90)


def score_segments(kind: str, by: list[str], seed: int) -> Iterator[Record]:
    """Yield the metrics of the policy by the columns `by`, then of each segment. Publishers do not differ."""
    log = simulate_kind(kind, 50_000, seed)
    advice = coalition_gym.advise_segments(auction_log := convert_to_log(log), by, max_size=MAX_SIZE)
    codes = divide_log(auction_log, by)[0].segment.codes
    value = log.compute_policy_value(np.array(advice.policy["size"])[codes])
    gain, (low, high) = value - log.rewards[advice.common_size - 1], advice.segment_gain_interval
    is_covered = low - 1e-6 * value <= gain <= high + 1e-6 * value
    yield {COVERAGE: is_covered, "true gain": gain / value, "estimated": advice.segment_gain / value}
    for code, segment in enumerate(advice.segments.values()):
        gains, sizes = log.gains[:, codes == code], log.columns["size"][codes == code]
        rewards, played_reward = gains.mean(axis=1), gains[sizes - 1, np.arange(len(sizes))].mean()
        reward = rewards[segment.recommended_size - 1]
        loss, interval = 1 - reward / rewards.max(), segment.expected_gain_interval
        yield make_record(segment, loss, interval, reward - played_reward)


def check_segments(report: BenchmarkReport, seeds: range) -> None:
    """Score the gain from choosing by segment on logs of 50,000 rows."""
    policies, segments = defaultdict(list), defaultdict(list)
    for (kind, by), seed in itertools.product(SEGMENT_KINDS, seeds):
        policy_record, *segment_records = score_segments(kind, by, seed)
        policies[name := f"{kind}, by {' and '.join(by)}"].append(policy_record)
        segments[name] += segment_records
    print_table("policies by segment", policies.items())
    print_table("their segments", segments.items(), ["confident", ERROR, COVERAGE, "within 2%"])
    report.start_section("Segments, worst kind")
    report.add_value("policies' intervals hold", min(list_percents(policies, COVERAGE)), "%", minimum=90)
    report.add_value("segments' intervals hold", min(list_percents(segments, COVERAGE)), "%", minimum=90)
    report.add_value("confident segments over 5% off", max(list_percents(segments, ERROR)), "%", maximum=2)


if __name__ == "__main__":
    parts = {
        "kinds": check_kinds,
        "large": check_large_logs,
        "values": check_policy_values,
        "segments": check_segments,
    }
    run_parts(parts, __doc__, "--logs", first_seed=600)
