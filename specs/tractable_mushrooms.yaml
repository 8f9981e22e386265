# A machine of elimination width 12, learnt from the data, then trained and scored exactly.
# benchmarks/tractable.py runs it on the seven UCI sets; see docs/accuracy.md.
version: 2
seed: 0
data:
  train: {dataset: mushrooms, split: train}
  valid: {dataset: mushrooms, split: valid}
  test: {dataset: mushrooms, split: test}
model:
  units:
    v: {type: binary, role: visible}
    hub: {type: categorical, role: hidden, states: 16}
passes:
  - tractable: {width: 12}
train:
  method: exact
  optimizer: lbfgs
  epochs: 300
  weight_decay: 0.00003
  validate_every: 20
  patience: 3
evaluate:
  - log_likelihood: {on: valid, method: exact}
  - log_likelihood: {on: test, method: exact}
