# Mocanu et al. 2016, Fig. 3d: a GXBM with 100 visible and 1,000 hidden units, on random data.
# With one seed, each run is the start of the next.
version: 2
data:
  train: {dataset: normal}
  test: {dataset: normal}
model:
  units:
    v: {type: gaussian}
    h: {type: binary, role: hidden, size: 1000}
passes: [xbm]
train:
  method: mean_cd # with noise in the reconstructions, random data leaves nothing to learn
  k: 1
  epochs: 100
  batch_size: 1 # the paper gives none, and its rate learns nothing on the mean of 100 rows
  learning_rate: 0.001
  momentum: 0.5
  weight_decay: 0.0002
evaluate:
  - reconstruction: {on: train}
  - reconstruction: {on: test}
sweep:
  grid:
    train.epochs: [0, 1, 2, 3, 5, 10, 20, 50, 100]
  figures:
    convergence: {kind: lines, x: train.epochs, y: test_reconstruction_rmse}
