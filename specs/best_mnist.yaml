# A sparse RBM of 200,000 weights on MNIST. Its settings were chosen with the last 10,000 training
# images held out.
version: 2
seed: 0
data:
  train: {dataset: mnist, split: train, binarize: sample}
  test: {dataset: mnist_binarized, split: test}
model:
  units:
    v: {type: binary, role: visible}
    # Units that start mostly off stay so, and each comes to detect a rare pattern.
    h: {type: binary, role: hidden, size: 2500, bias: -4}
passes:
  - neighborhoods: {between: [v, h], n_weights: 200000, sharpness: 2, scale: 0.1}
train:
  method: pcd
  k: {start: 2, end: 14}
  epochs: 160
  batch_size: 128
  optimizer: adam
  center: true
  data_biases: true
  learning_rate: {start: 0.012, end: 0}
  momentum: 0
  weight_decay: 3e-5
  rewire: {fraction: 0.2, every: 5}
  checks: 4
evaluate:
  - log_likelihood: {on: test, raise_rows: 100}
  # At its default length RAISE has not settled on a machine this large, so both run again.
  - log_likelihood: {on: test, method: ais, sweeps: 100000, name: long_ais}
  - log_likelihood: {on: test, max_rows: 100, method: raise, chains: 3, sweeps: 100000, name: long_raise}
