# The control for xbm_mnist.yaml: the same recipe and as many weights, placed at random.
version: 2
seed: 0
data:
  train: {dataset: mnist, split: train, binarize: sample}
  test: {dataset: mnist_binarized, split: test}
model:
  units:
    v: {type: binary, role: visible}
    h: {type: binary, role: hidden, size: 500}
passes:
  - fixprob: {between: [v, h], n_weights: 10790}
train:
  method: cd
  k: 1
  epochs: 259
  batch_size: 100
  learning_rate: 0.05
  momentum: {1: 0.5, 6: 0.9}
  weight_decay: 0.0002
evaluate:
  - log_likelihood: {on: test}
  - topology
