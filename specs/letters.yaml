# One case of the letter experiment of Farguell et al. 2006: 20% noise and one hidden unit, with
# one output of 24 states in place of their five bits. The letters are generated, not downloaded.
version: 2
seed: 0
data:
  train: {dataset: letters, options: {noise: 0.2, code: category}}
  test: {dataset: letters, options: {noise: 0.2, code: category}}
model:
  units:
    pixel: {type: binary, role: input, size: 2500}
    letter: {type: categorical, role: visible, states: 24}
    h: {type: binary, role: hidden, size: 1}
passes:
  - all_factors: {order: 2}
train: {method: exact, optimizer: lbfgs, epochs: 200, weight_decay: 0.25, tolerance: 1e-3}
evaluate:
  - accuracy: {on: test}
