# `python -m mkdocs serve` shows the manual and the API reference; `build` writes them to site/.
site_name: pgmbm
strict: true
theme: readthedocs
hooks: [docs/site.py]
exclude_docs: |
  site.py
  __pycache__
validation: {omitted_files: warn, unrecognized_links: warn, anchors: warn}
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            docstring_style: numpy
            heading_level: 2
            show_root_heading: true
            show_root_full_path: false
            show_source: false
            show_bases: false
            show_if_no_docstring: true
            inherited_members: true
            merge_init_into_class: true
nav:
  - index.md
  - Start here: [fit.md, sklearn.md, sequences.md, spins.md, annealing.md, hardware.md, images.md]
  - Building a machine: [models.md, passes.md, columns.md]
  - Learning: [training.md, exact-learning.md, report.md]
  - Asking it: [inference.md, exact.md]
  - Large jobs: [scale.md, gpu.md, cluster.md]
  - Commands and files: [cli.md, specs.md, sweeps.md, data.md, formats.md]
  - API reference:
      - reference/pgmbm.md
      - reference/pgmbm.passes.md
      - reference/pgmbm.report.md
      - reference/pgmbm.sequences.md
      - reference/pgmbm.interop.sklearn.md
      - reference/pgmbm.interop.dimod.md
      - reference/results.md
  - Measured figures: [accuracy.md, results.md, reproduction.md, performance.md]
  - The project: [api.md, changelog.md, architecture.md]
