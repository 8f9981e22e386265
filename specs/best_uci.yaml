# The UCI suite. Each set's machine and settings were chosen on its validation rows. The usual recipe
# is neighbourhoods and links by mutual information, then the centred gradient with Adam.
version: 2
seed: 0
data:
  train: {dataset: mushrooms}
  valid: {dataset: mushrooms}
  test: {dataset: mushrooms}
model:
  units:
    v: {type: binary}
    h: {type: binary, role: hidden, size: 50}
passes: [neighborhoods]
train:
  method: pcd
  optimizer: adam
  center: true
  bias_decay: 0
evaluate:
  - log_likelihood: {on: valid}
  - log_likelihood: {on: test, raise_rows: 100}
sweep:
  grid:
    set:
      adult:
        data:
          train: &adult {dataset: adult, one_hot: [5, 8, 5, 16, 5, 7, 14, 6, 5, 2, 2, 2, 5, 41]}
          valid: *adult
          test: *adult
        model.units: # each has one more state than bits, for a row that sets none
          age: {type: categorical, states: 6}
          workclass: {type: categorical, states: 9}
          fnlwgt: {type: categorical, states: 6}
          education: {type: categorical, states: 17}
          education_years: {type: categorical, states: 6}
          marital_status: {type: categorical, states: 8}
          occupation: {type: categorical, states: 15}
          relationship: {type: categorical, states: 7}
          race: {type: categorical, states: 6}
          sex: {type: categorical, states: 3}
          capital_gain: {type: categorical, states: 3}
          capital_loss: {type: categorical, states: 3}
          hours: {type: categorical, states: 6}
          country: {type: categorical, states: 42}
        passes: [regressions]
        train: null
        evaluate: &exact
          - log_likelihood: {on: valid, method: exact}
          - log_likelihood: {on: test, method: exact}
      connect4:
        data: {train: &connect4 {dataset: connect4}, valid: *connect4, test: *connect4}
        model.units.h.size: 100
        passes:
          - neighborhoods:
              {measure: mutual_information, n_weights: 20475, n_links: 7875}
        train.k: 10
        train.epochs: 62
        train.learning_rate: {start: 0.03, end: 0}
        train.weight_decay: 1e-6
      dna:
        data: {train: &dna {dataset: dna, one_hot: 3}, valid: *dna, test: *dna}
        model.units: {v: {type: categorical, states: 4}}
        passes: [regressions]
        train: null
        evaluate: *exact
      mushrooms:
        data: {train: &mushrooms {dataset: mushrooms}, valid: *mushrooms, test: *mushrooms}
        model.units.h: {type: categorical, role: hidden, states: 16}
        passes: [tractable: {width: 12}]
        train: {method: exact, optimizer: lbfgs, epochs: 300, weight_decay: 3e-5}
        evaluate: *exact
      nips:
        data: {train: &nips {dataset: nips}, valid: *nips, test: *nips}
        model.units.h.size: 500
        passes:
          - neighborhoods:
              {measure: mutual_information, n_weights: 31000, n_links: 1000, sharpness: 2}
        train.k: 2
        train.epochs: 200
        train.learning_rate: {start: 0.01, end: 0}
        train.weight_decay: 0.03
      ocr_letters:
        data: {train: &ocr_letters {dataset: ocr_letters}, valid: *ocr_letters, test: *ocr_letters}
        model.units.h.size: 800
        passes:
          - neighborhoods:
              {measure: mutual_information, n_weights: 41000, n_links: 1000, sharpness: 1.5, scale: 0.1}
        train.k: 8
        train.epochs: 62
        train.learning_rate: {start: 0.02, end: 0}
        train.weight_decay: 2e-5
        train.data_biases: true
      web:
        data: {train: &web {dataset: web}, valid: *web, test: *web}
        model.units.h.size: 500
        passes:
          - neighborhoods:
              {measure: mutual_information, n_weights: 22000, n_links: 2000, sharpness: 2}
        # Under PCD this set often ends tens of nats worse, depending on the seed.
        train.method: tempering
        train.temperatures: 6
        train.k: 2
        train.epochs: 120
        train.learning_rate: {start: 0.015, end: 0}
        train.weight_decay: 2e-5
        train.data_biases: true
        train.batch_size: 200
        train.chains: 64
  columns:
    - n_hidden
    - n_weights
    - valid_log_likelihood
    - test_log_likelihood
    - test_log_likelihood_raise_gap
