# Mocanu et al. 2016, Table 2: CalTech 101 Silhouettes. The paper's wide machines have about 13
# weights for each hidden unit.
version: 2
data:
  train: {dataset: caltech28}
  test: {dataset: caltech28}
model:
  units:
    v: {type: binary}
    h: {type: binary, role: hidden, size: 500}
passes: [xbm]
train:
  method: cd
  k: 1
  epochs: 259
  batch_size: 100
  learning_rate: 0.05
  momentum: {1: 0.5, 6: 0.9}
  weight_decay: 0.0002
evaluate:
  - log_likelihood: {on: train}
  - log_likelihood: {on: test}
  - topology
sweep:
  grid:
    set:
      caltech16: {data.train.dataset: caltech16, data.test.dataset: caltech16}
      caltech28: {data.train.dataset: caltech28, data.test.dataset: caltech28}
    model.units.h.size: [25, 500]
    machine:
      rbm: {passes: [dense]}
      # As many hidden units as the RBM.
      xbm: {passes: [xbm]}
      fixprob: {passes: [fixprob: {n_weights: {weights_of: xbm}}]}
      trprtr:
        passes: [dense]
        train.prune: {n_weights: {weights_of: xbm}, fraction: 0.5, rounds: 50}
      # As many weights as the RBM.
      wide_xbm:
        model.units.h.size: &wide {weights_of: rbm, per: 13}
        passes: [xbm: {n_weights: {weights_of: rbm}}]
      wide_fixprob:
        model.units.h.size: *wide
        passes: [fixprob: {n_weights: {weights_of: rbm}}]
      wide_trprtr:
        model.units.h.size: *wide
        passes: [dense]
        train.prune: {n_weights: {weights_of: rbm}, fraction: 0.5, rounds: 50}
  columns:
    - n_hidden
    - n_weights
    - epochs
    - train_log_likelihood
    - test_log_likelihood
    - topology_mean_path
    - topology_clustering
