# Mocanu et al. 2016, Fig. 3b: the degrees of an XBM with 100 visible and 1,000 hidden units.
version: 2
model:
  units:
    v: {type: binary, size: 100}
    h: {type: binary, role: hidden, size: 1000}
passes: [xbm]
evaluate: [topology]
sweep:
  seeds: [0, 1, 2, 3, 4, 5, 6, 7, 8, 9]
  grid:
    topology:
      xbm: {passes: [xbm]}
      no_local_edges: {passes: [xbm: {phi: 0}]}
      fixprob: {passes: [fixprob: {n_weights: {weights_of: xbm}}]}
  figures:
    degrees: {kind: degrees}
