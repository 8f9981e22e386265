"""AIS on a trained XBM, beside a plain scipy.sparse script."""

import math

import pgmbm
from benchmarks import learners, training
from benchmarks.plain import PlainMachine
from benchmarks.section import Kernel, Target, figure, in_turn, table, thread_target
from benchmarks.training import ONE, OURS, PLAIN, SCIPY

CHAINS = 128
#: As many as Salakhutdinov and Murray 2008 take.
STEPS = 14_500
# No start may give a pixel a rate of 0.
_SMOOTHING = 0.02


def measure(quick):
    rows = learners.mnist()
    program = pgmbm.compile(training.xbm("xbm", rows), backend="numba")
    program.fit(rows, rng=0, progress=False, **learners.RECIPE | {"epochs": 10})
    plain, answers = PlainMachine(program.model), {}
    rates = (1 - _SMOOTHING) * rows.mean(axis=0) + _SMOOTHING / 2
    steps = STEPS // 10 if quick else STEPS

    def script():
        answers[PLAIN] = plain.log_partition(rates, CHAINS, steps)

    def ours(name, **runtime):
        def run():
            compiled = pgmbm.compile(program.model, **runtime)
            found = compiled.log_partition(method="ais", chains=CHAINS, sweeps=steps, rng=0)
            answers[name] = found.value, found.stderr

        return run

    contenders = {
        PLAIN: script,
        SCIPY: ours(SCIPY, backend="scipy"),
        OURS: ours(OURS, backend="numba"),
        ONE: ours(ONE, backend="numba", threads=1),
    }
    contenders[OURS]()
    seconds, (truth, error) = in_turn(contenders, 1), answers[OURS]
    for name, (value, stderr) in answers.items():
        assert abs(value - truth) < 5 * math.hypot(stderr, error), f"{name} disagrees: {answers}"
    return {"steps": steps, "seconds": seconds, "answers": answers}


def tables(result):
    rows = [
        (name, figure(seconds), "{:.2f} ± {:.2f}".format(*result["answers"][name]))
        for name, seconds in result["seconds"].items()
    ]
    return {"ais": table(("sampler", "seconds", "log Z"), rows)}


def targets(result):
    seconds, script = result["seconds"], "a plain scipy.sparse script"
    return [
        Target("AIS on an XBM", script, seconds[PLAIN] / seconds[OURS], 18, is_headline=True),
        Target("AIS on the scipy backend", script, seconds[PLAIN] / seconds[SCIPY], 1),
        thread_target("AIS on an XBM", seconds[ONE], seconds[OURS]),
    ]


def kernels(result):
    products = 2 * training.SIZES["xbm"][1] * CHAINS * result["steps"]
    counted, seconds = "2 multiply-adds a weight, chain and step", result["seconds"][OURS]
    work = (2 * products, "float32"), (4 * products, "cache")
    return [Kernel(f"AIS, {training.MODELS['xbm']}", counted, seconds, *work)]
