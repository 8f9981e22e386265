# A small XBM on scikit-learn's 8 x 8 digits. It needs no download.
version: 2
seed: 0
data:
  train: {dataset: digits, binarize: sample}
  test: {dataset: digits, binarize: sample}
model:
  units:
    v: {type: binary, role: visible}
    h: {type: binary, role: hidden, size: 64}
passes:
  - xbm: {between: [v, h]}
train:
  method: pcd
  epochs: 200
  batch_size: 32
  learning_rate: {start: 0.05, end: 0}
  momentum: 0.9
evaluate:
  - log_likelihood: {on: test}
