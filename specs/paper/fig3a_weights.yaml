# Mocanu et al. 2016, Fig. 3a: the weights of an XBM with 784 visible and 1,000 hidden units.
# The paper does not say what it was trained on; this takes MNIST and the recipe of Table 1.
version: 2
data:
  train: {dataset: mnist, binarize: sample}
model:
  units:
    v: {type: binary}
    h: {type: binary, role: hidden, size: 1000}
passes: [xbm]
train:
  method: cd
  k: 1
  epochs: 259
  batch_size: 100
  learning_rate: 0.05
  momentum: {1: 0.5, 6: 0.9}
  weight_decay: 0.0002
sweep:
  figures:
    weights: {kind: weights}
