"""Running a spec whose model is `potts`: fit an alignment, draw from it, and compare the two."""

import math

import numpy as np

from pgmbm import sequences
from pgmbm.ir.model import Model
from pgmbm.report.page import write_family_report
from pgmbm.spec.measures import Metrics
from pgmbm.spec.outputs import CHECKPOINT, RunFolder
from pgmbm.spec.parse import Parsed
from pgmbm.train.checkpoints import Checkpoint

DRAWS = 5000


def read_family(parsed: Parsed) -> sequences.Alignment:
    source, recipe = parsed.spec.data.train, parsed.spec.model.potts
    assert source is not None
    assert recipe is not None
    with parsed.at("data", "train"):
        return sequences.read_alignment(source.path, recipe.alphabet)


def run_family(
    parsed: Parsed,
    family: sequences.Alignment,
    folder: RunFolder | None,
    *,
    resume: bool,
    progress: bool | None,
) -> tuple[Model, Metrics]:
    spec = parsed.spec
    assert spec.model.potts is not None
    training, drawing = np.random.default_rng(spec.seed).spawn(2)
    weights, checkpoint = family.weights(threads=spec.threads), None
    if folder is not None:
        folder.keep_users_files()
        checkpoint = Checkpoint(folder.path / CHECKPOINT, {"seed": spec.seed})
    how = spec.model.potts.model_dump(exclude={"alphabet"})
    how |= {"checkpoint": checkpoint, "resume": resume, "progress": progress}
    with parsed.at("model", "potts"):
        model = sequences.fit(family, weights=weights, rng=training, threads=spec.threads, **how)
    try:
        drawn = sequences.sample(model, DRAWS, rng=drawing, threads=spec.threads)
        r = sequences.pair_correlation(family, drawn, weights=weights)
    except BaseException as error:
        if folder is not None:
            error.add_note(f"The trained model is kept in {folder.write_unscored(model)}.")
        raise
    metrics: Metrics = {
        "n_sequences": len(family),
        "n_effective": float(weights.sum()),
        "n_sites": model.n_units,
        "n_weights": model.n_weights,
    }
    metrics |= {} if math.isnan(r) else {"pair_correlation": r}
    if folder is not None:
        folder.write(spec, model, metrics)
        page = folder.path / "report.html"
        write_family_report(page, model, family, drawn, weights, metrics, folder.path.name)
    return model, metrics
