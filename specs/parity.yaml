# Three bits of even parity. With the third-order term, the log-likelihood reaches -ln 4 = -1.386;
# without it, -ln 8. Odd rows never occur, so the run warns that the term's best weight is infinite.
version: 2
seed: 0
data:
  train: {path: parity.csv, spins: true}
model:
  units:
    bits: {type: spin, role: visible}
passes:
  - all_factors: {order: 2}
  - all_factors: {order: 3}
train: {method: exact, optimizer: lbfgs, epochs: 100}
evaluate:
  - log_likelihood: {on: train}
