# Mocanu et al. 2016, section 4.2.2: latitude and longitude from the 68 audio features. The columns
# are not scaled until training, so the two in degrees have the highest deviations, and take the hubs.
version: 2
data:
  train: {dataset: music}
  cross_validation: {folds: 10}
model:
  units:
    v: {type: gaussian}
    h: {type: binary, role: hidden, size: 400}
passes: [xbm]
train:
  method: mean_cd
  k: 1
  epochs: 100
  batch_size: 1 # the paper gives none, and its rate learns nothing on the mean of 100 rows
  learning_rate: 0.001
  momentum: 0.5
  weight_decay: 0.0002
  standardize: true
evaluate:
  - imputation: {units: ["v[68]", "v[69]"], great_circle: true, chains: 8, sweeps: 500, burn_in: 100}
  # Not the paper's: the training rows' place of least expected distance.
  - imputation: {units: ["v[68]", "v[69]"], loss: great_circle, name: decided}
sweep:
  grid:
    machine:
      gxbm: {passes: [xbm]}
      grbm: {passes: [dense]}
      mean: {model.units: {v: {type: gaussian}}, passes: []} # always predicts the training mean
  columns: [n_hidden, n_weights, test_imputation_km, decided_km]
