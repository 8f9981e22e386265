# A small XBM on scikit-learn's 8 x 8 digits. It needs no download.
# `pgmbm run FILE` runs it, `--set train.epochs=20` changes a key, and `pgmbm schema` lists them all.
# A changed run needs a folder of its own, `--out DIR`, or `--overwrite`.
# For a table of your own, `pgmbm fit TABLE` writes a spec that suits it.
version: 2
seed: 0
data:
  # A file is {path: rows.csv}. `sample` draws each bit afresh, with its grey level as its chance.
  train: {dataset: digits, binarize: sample}
  test: {dataset: digits, binarize: sample}
model:
  units:
    v: {type: binary, role: visible}  # as many as the data has columns
    h: {type: binary, role: hidden, size: 64}
passes:
  # Passes join the units. Others are dense, neighborhoods and tractable.
  - xbm: {between: [v, h]}
train:
  method: auto  # it chooses whatever is not given; others are cd, pcd, tempering and exact
  epochs: 100
evaluate:
  # Exact where that is affordable, and otherwise by AIS, with its error.
  - log_likelihood: {on: test}
