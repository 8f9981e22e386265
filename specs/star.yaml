# Three spins around a fourth, with symbols for weights.
# `pgmbm decimate specs/star.yaml --units s` derives Eq. 11 of Farguell et al. 2006.
version: 2
model:
  unit_type: spin
  terms:
    - {units: [i, s], weight: J_i}
    - {units: [j, s], weight: J_j}
    - {units: [k, s], weight: J_k}
