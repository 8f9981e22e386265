# Mocanu et al. 2016, Table 1: MNIST, on the recipe of Salakhutdinov and Murray 2008. The paper's
# wide machine has 27,000 hidden units; a unit for every 14.52 weights gives 26,997.
version: 2
data:
  train: {dataset: mnist, binarize: sample}
  test: {dataset: mnist_binarized}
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
    case:
      small: {model.units.h.size: 20}
      large: {model.units.h.size: 500}
      large_cd25: # one more step every ten epochs, at a rate of 0.05 / k
        model.units.h.size: 500
        train.k: {
          1: 1, 11: 2, 21: 3, 31: 4, 41: 5, 51: 6, 61: 7, 71: 8, 81: 9, 91: 10, 101: 11,
          111: 12, 121: 13, 131: 14, 141: 15, 151: 16, 161: 17, 171: 18, 181: 19, 191: 20,
          201: 21, 211: 22, 221: 23, 231: 24, 241: 25
        }
        train.learning_rate: {
          1: 0.05, 11: 0.025, 21: 0.01667, 31: 0.0125, 41: 0.01, 51: 0.008333,
          61: 0.007143, 71: 0.00625, 81: 0.005556, 91: 0.005, 101: 0.004545,
          111: 0.004167, 121: 0.003846, 131: 0.003571, 141: 0.003333, 151: 0.003125,
          161: 0.002941, 171: 0.002778, 181: 0.002632, 191: 0.0025, 201: 0.002381,
          211: 0.002273, 221: 0.002174, 231: 0.002083, 241: 0.002
        }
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
        model.units.h.size: &wide {weights_of: rbm, per: 14.52}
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
