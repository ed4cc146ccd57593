"""Time and memory of fresh processes: start-up, the demo, `advise` and `leaderboard`."""

import os
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

import duckdb
import gymnasium as gym
import numpy as np
import pandas as pd

from coalition_gym import ENV_ID, AuctionLog
from coalition_gym.envs import RecordVectorLog
from coalition_gym.tables import Campaigns
from environment_speed import make_cartpole_workload
from production_logs import Traits, simulate_log
from timing import BenchmarkReport, measure_rates

FIRST_STEP_SCRIPT = (
    "import gymnasium; env = gymnasium.make('coalition_gym:CoalitionAuction-v0', {});"
    "env.reset(); env.step(0); print()"
)
DEMO_COMMAND = re.search(r"coalition-gym (compare .*)", (Path(__file__).parents[1] / "Makefile").read_text())[
    1
]
# Forked from a small process, since a child's peak memory starts from its parent's.
PEAK_MEMORY_SCRIPT = (
    "import resource, subprocess, sys; subprocess.run(sys.argv[1:], check=True);"
    "usage = resource.getrusage(resource.RUSAGE_CHILDREN);"
    "print(usage.ru_utime + usage.ru_stime, usage.ru_maxrss)"
)
BARE_READ_SCRIPT = (
    "import duckdb, sys; print();"
    "duckdb.execute('SELECT * REPLACE (hash(device) AS device) FROM read_csv(?)', sys.argv[1:]).fetchnumpy()"
)


class ProcessCost(NamedTuple):
    """Seconds to the first output, total seconds, CPU seconds, and peak resident memory."""

    first_output: float
    seconds: float
    cpu_seconds: float
    megabytes: float


def run_python(*arguments: str, cold: bool = False) -> ProcessCost:
    """Measure Python with `arguments` in a temporary directory. `cold` uses an empty Numba cache."""
    with tempfile.TemporaryDirectory() as directory:
        environment = os.environ | ({"NUMBA_CACHE_DIR": directory} if cold else {})
        start_time = time.perf_counter()
        argv = [sys.executable, "-c", PEAK_MEMORY_SCRIPT, sys.executable, *arguments]
        with subprocess.Popen(
            argv, cwd=directory, env=environment, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL
        ) as child:
            child.stdout.readline()
            first_output = time.perf_counter() - start_time
            remaining_output = child.stdout.read()
        if child.returncode:
            raise RuntimeError(f"arguments={arguments} failed with exit status {child.returncode}")
        units_per_megabyte = 2**20 if sys.platform == "darwin" else 2**10
        cpu_seconds, peak_memory = map(float, remaining_output.split()[-2:])
        return ProcessCost(
            first_output, time.perf_counter() - start_time, cpu_seconds, peak_memory / units_per_megabyte
        )


def run_command(line: str, *extra_arguments: str, cold: bool = False) -> ProcessCost:
    """Measure the CLI command `line`, followed by `extra_arguments`."""
    return run_python("-m", "coalition_gym", *line.split(), *extra_arguments, cold=cold)


def benchmark_start_up(report: BenchmarkReport) -> None:
    report.start_section("Start-up and the demo")
    for values in ("bernoulli(0.11)", "beta(0.6, 3.3)"):
        script = FIRST_STEP_SCRIPT.format(f"values={values!r}")
        report.add_value(
            f"import, make, first step on {values}",
            min(run_python("-c", script).seconds for _ in range(3)),
            " s",
            maximum=1.5,
        )
    report.add_value("the same, compiling", run_python("-c", script, cold=True).seconds, " s")
    demo = run_command(DEMO_COMMAND, cold=True)
    report.add_value("the demo, compiling: first output", demo.first_output, " s", maximum=2)
    report.add_value("the demo, compiling: end", demo.seconds, " s", maximum=45)
    run_command("compare --horizon 1000 --jobs 1")
    paper = run_command("compare --horizon 1000000 --agents lg gg osub ucb exp3")
    report.add_ratio(
        "the paper's benchmark on all cores",
        5 * 20 * 10**6 / paper.seconds,
        "CartPole",
        *measure_rates(make_cartpole_workload()),
        25,
    )
    report.add_value("the paper's benchmark, largest process", paper.megabytes, " MB", maximum=500)


def report_cost(
    report: BenchmarkReport,
    label: str,
    cost: ProcessCost,
    seconds: float | None = None,
    megabytes: float | None = None,
) -> None:
    """Report the time and the peak memory of `cost`, with the targets `seconds` and `megabytes`."""
    report.add_value(f"{label} ({cost.cpu_seconds:.1f} s of CPU)", cost.seconds, " s", maximum=seconds)
    report.add_value(f"{label}, peak memory", cost.megabytes, " MB", maximum=megabytes)


def benchmark_production_log(report: BenchmarkReport, directory: str) -> None:
    """Advise on 40 copies of a confounded log, which are not in time order, and then on 10,000 segments."""
    columns = simulate_log(Traits("device", has_propensity=True), 250_000, 0).columns
    frame, path = pd.DataFrame(columns).drop(columns=["clicks", "revenue"]), Path(directory, "production.csv")
    header, rows = frame.round({"propensity": 6}).to_csv(index=False).split("\n", 1)
    with path.open("w") as file:
        file.writelines([header, "\n", *[rows] * 40])
    duckdb.read_csv(path).write_parquet(str(path.with_suffix(".parquet")))
    for suffix in (".csv", ".parquet"):
        cost = run_command("advise --max-size 40", str(path.with_suffix(suffix)))
        report_cost(report, f"10,000,000 rows, five context columns, {suffix}", cost, 30, 2000)
    report_cost(report, "DuckDB alone, reading that file", run_python("-c", BARE_READ_SCRIPT, str(path)))

    columns = simulate_log(Traits("device"), 1_000_000, 0).columns
    outcomes = (columns[name] for name in ("size", "won", "winning_bid", "price"))
    path = Path(directory, "segments.parquet")
    AuctionLog.from_arrays(
        *outcomes, context={"device": columns["device"], "site": columns["user_id"] % 3333}
    ).save(path)
    cost = run_command("advise --max-size 40 --by device --by site", str(path))
    report_cost(report, "1,000,000 rows, 9,999 segments", cost)


def benchmark_campaign_log(report: BenchmarkReport, directory: str) -> None:
    """Advise on 30,000 random subsets of 256 campaigns, of which 2% to 50% are sent, against 10 rivals."""
    rng, path = np.random.default_rng(0), Path(directory, "campaigns.parquet")
    sent = rng.random((30_000, 256)) < rng.uniform(0.02, 0.5, (30_000, 1))
    own_bids = sent * rng.uniform(0.5, 1, 256) * rng.random(sent.shape) ** rng.uniform(2, 30, 256)
    bids = np.column_stack([own_bids, rng.random((len(sent), 10)) ** 3])
    winners, (prices, top_bids) = bids.argmax(axis=1), np.sort(bids)[:, -2:].T
    campaigns = Campaigns.from_arrays(list(map(str, range(256))), sent, np.where(winners < 256, winners, -1))
    AuctionLog.from_arrays(sent.sum(axis=1), winners < 256, top_bids, prices, campaigns=campaigns).save(path)
    report_cost(report, "30,000 rows, 256 campaigns", run_command("advise", str(path)), 15)


def benchmark_advise(report: BenchmarkReport) -> None:
    report.start_section("`advise`")
    with tempfile.TemporaryDirectory() as directory:
        for step_count, suffixes in [(1, [".csv"]), (10_000, [".csv", ".csv.gz", ".parquet"])]:
            envs = RecordVectorLog(gym.make_vec(ENV_ID, 1000, values="beta(0.6, 3.3)"), scale=300)
            envs.reset(seed=0)
            rng = np.random.default_rng(0)
            for _ in range(step_count):
                envs.step(rng.integers(60, size=1000))
            for suffix in suffixes:
                path = Path(directory, f"log{suffix}")
                envs.save(path, overwrite=True)
                cost = min(run_command("advise", str(path)) for _ in range(2 if step_count == 1 else 1))
                report_cost(report, f"{1000 * step_count:,} rows, {suffix}", cost, 15, 1500)
        benchmark_production_log(report, directory)
        benchmark_campaign_log(report, directory)


def benchmark_leaderboard(report: BenchmarkReport) -> None:
    report.start_section("`leaderboard`")
    run_command("leaderboard --first-seeds 1")
    serial_seconds, parallel_seconds = (run_command(f"leaderboard --jobs {jobs}").seconds for jobs in (1, 2))
    report.add_value("quick tier, two jobs", parallel_seconds, " s", maximum=75)
    report.add_value("speed-up from one job to two", serial_seconds / parallel_seconds, "×", minimum=1.7)
