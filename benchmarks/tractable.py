"""specs/tractable_mushrooms.yaml on the UCI sets, beside a Chow-Liu tree and published models.

Only the weight decay changes. It is chosen on the validation rows, and then the test rows are
scored once.
"""

import argparse
import time
import warnings
from pathlib import Path

import pgmbm
from benchmarks import chow_liu

SPEC = Path(__file__).parents[1] / "specs/tractable_mushrooms.yaml"
DECAYS = (3e-5, 3e-4, 3e-3)
#: An RBM of 23 hidden units and NADE, from Germain et al. 2015.
PUBLISHED = {
    "adult": (-16.26, -13.19),
    "connect4": (-22.66, -11.99),
    "dna": (-96.74, -84.81),
    "mushrooms": (-15.15, -9.81),
    "nips": (-277.37, -273.08),
    "ocr_letters": (-43.05, -27.22),
    "web": (-29.38, -28.39),
}


def trained(name, decay):
    """The result, which has not seen the test rows, and its CPU seconds."""
    overrides = {f"data.{split}.dataset": name for split in ("train", "valid", "test")}
    overrides |= {"train.weight_decay": decay, "threads": 1}
    overrides["evaluate"] = [{"log_likelihood": {"on": "valid", "method": "exact"}}]
    began = time.process_time()
    result = pgmbm.run(SPEC, overrides=overrides, progress=False)
    return result, time.process_time() - began


def row(name):
    runs = {decay: trained(name, decay) for decay in DECAYS}
    decay = max(runs, key=lambda decay: runs[decay][0].metrics["valid_log_likelihood"])
    result, seconds = runs[decay]
    train, valid, test = (pgmbm.load_dataset(name, split) for split in ("train", "valid", "test"))
    score = pgmbm.compile(result.model).log_likelihood(test, method="exact")
    others = (chow_liu.fit(train, valid).log_likelihood(test), *PUBLISHED[name])
    return [
        name,
        f"{score.value:.2f} ± {score.diagnostics['row_stderr']:.2f}",
        *(f"{value:.2f}" for value in others),
        f"{decay:g}",
        f"{result.model.n_weights:,}",
        f"{seconds:.0f}",
    ]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("datasets", nargs="*", default=list(PUBLISHED))
    # One-hot columns are never on together, which is what the weight decay is for.
    warnings.filterwarnings("ignore", "the best weight is infinite")
    names = parser.parse_args().datasets
    print("| set | tractable | Chow-Liu | RBM 23 | NADE | weight decay | weights | CPU seconds |")
    print("| --- " * 8 + "|")
    for name in names:
        print("|", " | ".join(row(name)), "|", flush=True)


if __name__ == "__main__":
    main()
