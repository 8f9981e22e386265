# The UCI suite by one recipe: neighbourhoods and links by mutual information, then the centred
# gradient with Adam. Each set's settings were chosen on its validation rows.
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
  - log_likelihood: {on: valid, chains: 256, sweeps: 3000}
  - log_likelihood: {on: test, chains: 256, sweeps: 3000, raise_rows: 100}
sweep:
  grid:
    set:
      adult:
        data: {train: &adult {dataset: adult}, valid: *adult, test: *adult}
        model.units.h.size: 50
        passes:
          - neighborhoods:
              {measure: mutual_information, n_weights: 9503, n_links: 7503}
        train.k: 10
        train.epochs: 120
        train.learning_rate: {start: 0.03, end: 0}
        train.weight_decay: 3e-5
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
        data: {train: &dna {dataset: dna}, valid: *dna, test: *dna}
        model.units.h.size: 20
        passes:
          - neighborhoods:
              {measure: mutual_information, n_weights: 4000, n_links: 400}
        train.k: 5
        train.epochs: 143
        train.learning_rate: {start: 0.02, end: 0}
        train.weight_decay: 3e-4
      mushrooms:
        data: {train: &mushrooms {dataset: mushrooms}, valid: *mushrooms, test: *mushrooms}
        model.units.h.size: 50
        passes:
          - neighborhoods:
              {measure: mutual_information, n_weights: 11816, n_links: 6216}
        train.k: 10
        train.epochs: 200
        train.learning_rate: {start: 0.01, end: 0}
        train.weight_decay: 3e-5
        train.bias_decay: 3e-5
        evaluate:  # its chains mix slowly, so annealing takes longer
          - log_likelihood: {on: valid, chains: 256, sweeps: 16000}
          - log_likelihood: {on: test, chains: 256, sweeps: 16000, raise_rows: 100}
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
