# Mocanu et al. 2016, Fig. 3c: how many times fewer weights an XBM has than an RBM.
version: 2
model:
  units:
    v: {type: binary, size: 100}
    h: {type: binary, role: hidden, size: 100}
passes: [xbm]
evaluate: [topology]
sweep:
  seeds: [0, 1, 2]
  grid:
    topology:
      xbm: {passes: [xbm]}
      no_local_edges: {passes: [xbm: {phi: 0}]}
    model.units.v.size: &sizes [10, 30, 100, 300, 600, 1000]
    model.units.h.size: *sizes
  columns: [n_weights, topology_savings, topology_mean_path, topology_clustering]
  figures:
    savings: {kind: heatmap, x: model.units.v.size, y: model.units.h.size, value: topology_savings}
