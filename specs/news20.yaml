# Wide data: which of 20,000 words each of 11,314 newsgroup posts holds. Each hidden unit is joined
# to 200 words that tend to occur together. The settings were chosen on a tenth of the training rows.
version: 2
seed: 0
data:
  train: {dataset: news20_bow}
  test: {dataset: news20_bow}
model:
  units:
    v: {type: binary, role: visible}
    h: {type: binary, role: hidden, size: 1000}
passes:
  - neighborhoods: {between: [v, h], n_weights: 200000, measure: mutual_information}
train:
  method: pcd
  k: 2
  epochs: 10
  optimizer: adam
  learning_rate: {start: 0.006, end: 0}
  momentum: 0.3 # more makes the weights swing ahead of the chains
  center: true
  data_biases: true
  weight_decay: 0.0001
evaluate:
  - log_likelihood: {on: test, chains: 32, sweeps: 8000}
  - independent_log_likelihood: {on: test}
