# A sparse RBM on MNIST, with as many weights as the XBM of Mocanu et al. Its settings were chosen
# with the last 10,000 training images held out.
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
  - neighborhoods: {between: [v, h], n_weights: 10790}
train:
  method: pcd
  k: {start: 1, end: 13}
  epochs: 300
  batch_size: 128
  optimizer: adam
  center: true
  data_biases: true
  learning_rate: {start: 0.04, end: 0}
  momentum: 0.3
  weight_decay: 2e-6
  rewire: {fraction: 0.2, every: 3}
evaluate:
  - log_likelihood: {on: test, raise_rows: 100}
