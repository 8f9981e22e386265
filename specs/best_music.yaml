# The music set's latitude and longitude from its 68 audio features, by ten-fold cross-validation.
# A sparse machine learns the chance of each place in the training rows, and the guess is the place
# of least expected distance. Each fold chooses its settings on a share of its own training rows.
version: 2
seed: 0
data:
  train: {dataset: music}
  cross_validation: {folds: 10}
  validation: {share: 0.1}
model:
  units:
    audio: {type: gaussian, role: input, size: 68}
    degrees: {type: gaussian, size: 2}
    h: {type: binary, role: hidden, size: 100}
passes:
  - codebook: {units: degrees, name: place}
  - xbm: {between: [audio, h], scale: 0.3}
  - dense: {between: [h, place], scale: 0.3}
train:
  method: exact
  optimizer: adam
  epochs: 20
  batch_size: 50
  learning_rate: {start: 0.05, end: 0}
  weight_decay: 0.001
evaluate:
  - log_likelihood: {on: valid}
  - imputation: {units: [degrees], loss: great_circle, on: valid}
  - imputation: {units: [degrees], loss: great_circle}
  # The same machine under other rules: its likeliest place, and its mean.
  - imputation: {units: [degrees], loss: zero_one, great_circle: true, name: likeliest}
  - imputation: {units: [degrees], great_circle: true, name: mean}
sweep:
  grid:
    train.weight_decay: [0.0003, 0.001, 0.003]
  choose: {axes: [train.weight_decay], greatest: valid_log_likelihood}
  columns: [n_hidden, n_weights, test_imputation_km, likeliest_km, mean_km]
