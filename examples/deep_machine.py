"""Train two machines layer by layer, stack them, and train the deep machine jointly.

The layers are narrow enough to sum, so every likelihood printed is exact.
"""

import pgmbm

train, test = (pgmbm.load_dataset("digits", split) > 7 for split in ("train", "test"))
recipe = {
    "method": "pcd",
    "k": 3,
    "epochs": 100,
    "optimizer": "adam",
    "center": True,
    "learning_rate": {"start": 0.03, "end": 0},
    "rng": 0,
}


def show(name: str, model: pgmbm.Model) -> None:
    program = pgmbm.compile(model)
    scores = [program.log_likelihood(rows, method="exact").value for rows in (train, test)]
    print(f"{name:24} train {scores[0]:.2f}  test {scores[1]:.2f}")


lower = pgmbm.compile(pgmbm.rbm(64, 10, rng=0), backend="scipy")
lower.fit(train, **recipe)
upper = pgmbm.compile(pgmbm.rbm(10, 16, rng=0), backend="scipy")
upper.fit(lower.transform(train), binarize="sample", **recipe)
show("lower machine", lower.model)
show("stack, share 1", pgmbm.stack(lower.model, upper.model, share=1))

deep = pgmbm.compile(pgmbm.stack(lower.model, upper.model), backend="scipy")
show("stack, share 0.5", deep.model)
deep.fit(train, **recipe)
show("stack, trained jointly", deep.model)

lower.fit(train, **recipe)
show("lower, trained as long", lower.model)
