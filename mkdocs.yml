site_name: bayesconv
theme:
  name: material
  font: false
  features: [navigation.tabs, navigation.footer, content.code.copy]
nav:
  - index.md
  - Tutorial: walkthrough.md
  - How-to guides:
      - choosing.md
      - signals.md
      - images.md
      - trained.md
      - volumes.md
      - tables.md
      - serving.md
      - forecasts.md
      - large.md
      - uncertainty.md
      - calibration.md
      - layers.md
      - training.md
      - migrating.md
      - troubleshooting.md
      - Notebooks:
          - notebooks/01_first_bayesian_cnn.ipynb
          - notebooks/02_batched_kernels.ipynb
          - notebooks/03_forecasting.ipynb
          - notebooks/04_segmentation.ipynb
          - notebooks/05_trained_network_made_bayesian.ipynb
          - notebooks/06_how_good_is_the_approximation.ipynb
  - Explanations:
      - fit.md
      - methods.md
      - variational.md
      - shapes.md
      - kernel.md
      - performance.md
      - architecture.md
  - Reference:
      - api.md
      - api/fit.md
      - api/predictions.md
      - api/calibration.md
      - api/metrics.md
      - api/plots.md
      - api/inference.md
      - api/likelihoods.md
      - api/layers.md
      - api/weights.md
      - api/training.md
      - api/ops.md
      - formats.md
      - glossary.md
validation:
  anchors: warn
markdown_extensions:
  - pymdownx.superfences
  - pymdownx.arithmatex:
      generic: true
extra_javascript:
  - https://cdnjs.cloudflare.com/ajax/libs/mathjax/3.2.2/es5/tex-mml-chtml.min.js
plugins:
  - search
  - mkdocs-jupyter:
      include: ["*.ipynb"]
      include_source: true
      cache: false
  - mkdocstrings:
      handlers:
        python:
          options:
            show_source: false
            show_root_heading: true
            heading_level: 2
            merge_init_into_class: true
            separate_signature: true
            filters: ["!^_", "^__call__$"]
            docstring_options:
              warn_unknown_params: false
