# Mocanu et al. 2016, Fig. 5: reconstruction of the music set, by 10-fold cross-validation.
version: 2
data:
  train: {dataset: music}
  cross_validation: {folds: 10}
model:
  units:
    v: {type: gaussian}
    h: {type: binary, role: hidden, size: 100}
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
  - reconstruction: {on: test, standardize: true}
  - topology
sweep:
  grid:
    model.units.h.size: [20, 50, 100, 200, 300, 400, 500, 600, 700, 800, 900, 1000]
    machine:
      gxbm: {passes: [xbm]}
      fixprob: {passes: [fixprob: {n_weights: {weights_of: gxbm}}]}
      trprtr:
        passes: [dense]
        train.prune: {n_weights: {weights_of: gxbm}, fraction: 0.5, rounds: 50}
      grbm: {passes: [dense]}
      narrow_grbm: # as many weights as the GXBM
        passes: [dense]
        model.units.h.size: {weights_of: gxbm, per: v}
  columns:
    - n_hidden
    - n_weights
    - test_reconstruction_rmse
    - test_reconstruction_pcc
    - test_reconstruction_p_value
    - topology_mean_path
    - topology_clustering
  figures:
    same_weights:
      kind: lines
      x: n_weights
      y: [test_reconstruction_rmse, test_reconstruction_pcc, topology_mean_path]
      where: {machine: [gxbm, fixprob, trprtr, narrow_grbm]}
    same_hidden:
      kind: lines
      x: model.units.h.size
      y: [test_reconstruction_rmse, test_reconstruction_pcc, n_weights]
      where: {machine: [gxbm, fixprob, trprtr, grbm]}
      log: [n_weights]
