# CalTech 101 Silhouettes: windows of three sizes, and links between near pixels.
# The settings were chosen on the validation rows.
version: 2
seed: 0
data:
  train: {dataset: caltech28}
  valid: {dataset: caltech28}
  test: {dataset: caltech28}
model:
  units:
    v: {type: binary}
    fine: {type: binary, role: hidden, size: 800}
    coarse: {type: binary, role: hidden, size: 100}
    whole: {type: binary, role: hidden, size: 30}
passes:
  - receptive_fields: {between: [v, fine], shape: [28, 28], size: 4, link_radius: 2.3}
  - receptive_fields: {between: [v, coarse], shape: [28, 28], size: 10}
  - dense: {between: [v, whole]}
train:
  method: pcd
  k: 8
  epochs: 120
  optimizer: adam
  center: true
  learning_rate: {start: 0.015, end: 0}
  momentum: 0.3
  weight_decay: 2e-4
  bias_decay: 0
  data_biases: true
evaluate:
  - log_likelihood: {on: valid}
  - log_likelihood: {on: test, raise_rows: 100}
