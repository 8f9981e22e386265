# One case of the letter experiment of Farguell et al. 2006: their machine at 20% noise, trained by
# L-BFGS from small weights. The letters are generated, so it needs no download.
# Codes 24 to 31 are unused, so the run warns that weights between outputs have no finite optimum.
version: 1
seed: 0
data:
  train: {dataset: letters, options: {noise: 0.2}, spins: true}
  test: {dataset: letters, options: {noise: 0.2}, spins: true}
model:
  units:
    pixel: {type: spin, role: input, size: 2500}
    code: {type: spin, role: visible, size: 5}
    h: {type: spin, role: hidden, size: 1}
passes:
  - all_factors: {order: 2}
train: {method: exact, optimizer: lbfgs, epochs: 200, weight_decay: 0.01, tolerance: 1e-3}
evaluate:
  - accuracy: {on: test}
