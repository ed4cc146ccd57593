"""The percentage of the best reward that the Thompson baselines lose; docs/context.md shows some rows.

python benchmarks/thompson_regret.py
"""

import numpy as np

from coalition_gym import evaluate, make_market
from coalition_gym.envs.interface import get_first_key
from peers_contextual import MABWiserLinUCB

HORIZON = 100_000
ROWS = [
    *(
        (f"random-{name}", 30, ["osub", "gp-ts"])
        for name in ("alike", "rivals", "reserve", "quality", "segments", "all")
    ),
    *((f"random-{name}", 8, ["osub", "gp-ts", "lin-ts", MABWiserLinUCB]) for name in ("context", "cycle")),
]

if __name__ == "__main__":
    for scenario, seed_count, agents in ROWS:
        markets = make_market(scenario)
        best_totals = [
            markets.get_episode_market(get_first_key(seed)).best_total(HORIZON) for seed in range(seed_count)
        ]
        results = (evaluate(agent, seed_count, HORIZON, scenario=scenario) for agent in agents)
        losses = [f"{np.mean(result.final_regret / best_totals):.2%}" for result in results]
        print(
            f"| `{scenario}`",
            seed_count,
            *losses,
            *[""] * (4 - len(agents)),
            sep=" | ",
            end=" |\n",
            flush=True,
        )
