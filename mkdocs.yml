site_name: jaxacts
site_description: Bipolar and learnable multi-slope activation functions for JAX and Flax
exclude_docs: "*.py"
theme:
  name: readthedocs
  highlightjs: false # It would load from another host.
extra_css: [style.css]
nav:
  - Installation: index.md
  - Library:
      - Guide: guide.md
      - Replacing activations: rewriting.md
      - Splines: splines.md
      - Exporting: exporting.md
      - Activation functions: activations.md
      - Performance: performance.md
      - API reference: api.md
  - Experiments:
      - Your own model: models.md
      - Training: training.md
      - Datasets: data.md
      - GPU, TPU and multi-host: devices.md
      - Comparing activations: comparing.md
      - Reproducing the MReLU paper: reproducing.md
      - Results: results.md
      - API reference: api-experiments.md
  - Architecture: architecture.md
validation:
  omitted_files: warn
  unrecognized_links: warn
  anchors: warn
markdown_extensions:
  - pymdownx.highlight: { noclasses: true }
  - pymdownx.superfences
  - toc: { permalink: true }
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            extensions: [docs/signatures.py]
            heading_level: 2
            members_order: source
            merge_init_into_class: true
            separate_signature: true
            show_root_heading: true
            show_source: false
