"""The work that release 0.1.0 stored in fixtures/release_0.1.0.

`python tests/release_0_1.py FOLDER`, with that release installed, writes it again.
"""

import os
import subprocess
import sys
from pathlib import Path

import numpy as np

import pgmbm

#: Both specs set `chains`, which their method ignores, as that release allowed.
RUN = {
    "version": 1,
    "backend": "scipy",
    "data": {"train": {"dataset": "digits", "rows": [0, 60], "binarize": "threshold"}},
    "model": {"units": {"v": {}, "h": {"role": "hidden", "size": 2}}},
    "passes": ["dense"],
    "train": {"method": "cd", "chains": 7, "epochs": 2},
    "evaluate": [{"log_likelihood": {"on": "train"}}],
}
SWEEP = RUN | {"sweep": {"grid": {"train.method": ["cd", "pcd"]}}}
#: Rows with gaps, whose chains that release wrote out as they were.
ROWS = np.where(np.eye(12, 6), np.nan, np.random.RandomState(0).rand(12, 6) < 0.5)
OPTIONS = {"method": "pcd", "batch_size": 5, "rng": 0}
#: Between them, these keep every kind of state. Each was stored after two epochs.
STATES = {
    "compiled": ("numba", {"method": "pcd"}),
    "ladders": ("scipy", {"method": "tempering", "chains": 2, "temperatures": 3}),
    "adam": ("scipy", {"optimizer": "adam", "center": True, "average": 0.5, "valid": ROWS}),
    "lbfgs": ("scipy", {"method": "exact", "optimizer": "lbfgs"}),
}
FIT = ["fit", "table.csv", "--out", "fit", "--backend", "scipy", "--threads", "1"]


def table():
    rng = np.random.RandomState(2)
    lines = (
        f"p{i},{rng.choice(['yes', 'no', ''])},{rng.choice([*'abc'])},{rng.randn():.2f}\n"
        for i in range(80)
    )
    return "".join(["id,smoker,city,height\n", *lines])


def program(backend="scipy"):
    rng = np.random.RandomState(1)
    terms = {(v, h): rng.randn() / 4 for v in range(6) for h in "gh"}
    hidden = dict.fromkeys("gh", pgmbm.Unit("binary", role="hidden"))
    model = pgmbm.Model.from_terms(terms | {("g", "h"): 0.3}, units=hidden)
    return pgmbm.compile(model, backend=backend)


if __name__ == "__main__":
    os.chdir(sys.argv[1])
    pgmbm.run(RUN, out="run")
    Path("run/report.html").unlink()
    pgmbm.sweep(SWEEP, out="sweep")
    program().fit(ROWS, epochs=2, temperatures=5, checkpoint="gaps.npz", **OPTIONS)
    (unbroken := program()).fit(ROWS, epochs=4, **OPTIONS)
    unbroken.model.save("gaps_after_4_epochs.npz")
    for name, (backend, options) in STATES.items():
        (each := program(backend)).fit(ROWS, epochs=2, rng=0, checkpoint=f"{name}.npz", **options)
        each.model.save(f"{name}_model.npz")
    Path("table.csv").write_text(table())
    subprocess.run([sys.executable, "-m", "pgmbm", *FIT], check=True)
    Path("fit/report.html").unlink()
    spec = Path("fit/spec.yaml")
    spec.write_text(spec.read_text().replace(str(Path.cwd()), ".."))
