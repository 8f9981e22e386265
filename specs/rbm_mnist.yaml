# The dense counterpart of xbm_mnist.yaml, with 392,000 weights.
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
  - dense: {between: [v, h]}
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
