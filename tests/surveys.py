"""A survey as people really keep one."""

import numpy as np
import pandas as pd

LEFT_OUT = ["id", "visited", "comment", "unused"]


def survey(n=400, seed=0):
    """Most columns depend on whether the respondent is well off."""
    rng = np.random.default_rng(seed)
    rich = rng.random(n) < 0.5

    def mostly(first, second):
        return np.where(rich ^ (rng.random(n) < 0.05), first, second)

    return pd.DataFrame(
        {
            "id": [f"{i:05d}" for i in rng.permutation(n)],
            "smoker": mostly("no", "yes"),
            "owner": mostly(True, False),
            "vote": mostly(1, -1),
            "town": mostly("Zürich", rng.choice(["Bern", "=Basel"], n)),
            "zip": mostly("00123", rng.choice(["04567", "89000"], n)),
            "agree": mostly(rng.integers(4, 6, n), rng.integers(1, 4, n)),
            "visits": rng.negative_binomial(1, np.where(rich, 0.5, 0.12)),
            "height": np.round(rng.normal(165 + 12 * rich, 5), 1),
            "income": np.round(rng.lognormal(9.5 + 1.5 * rich, 0.5), 2),
            "bonus": np.round(mostly(rng.lognormal(7, 1, n), 0.0), 2),
            "country": "CH",
            "visited": [f"2021-03-{1 + i % 28:02d}" for i in range(n)],
            "comment": [f"said that thing {i} was fine" for i in range(n)],
            "unused": None,
        }
    )
