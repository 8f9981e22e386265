# A dense Gaussian RBM on the Geographical Origin of Music features.
version: 2
seed: 0
data:
  train: {dataset: music, rows: [0, 950]}
  test: {dataset: music, split: train, rows: [950, 1059]}
model:
  units:
    v: {type: gaussian, role: visible}
    h: {type: binary, role: hidden, size: 20}
passes:
  - dense: {between: [v, h]}
train:
  method: pcd
  k: 5
  epochs: 300
  batch_size: 32
  learning_rate: {start: 0.01, end: 0}
  sigma: learn
  standardize: true
evaluate:
  - log_likelihood: {on: test}
