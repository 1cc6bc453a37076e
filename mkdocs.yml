site_name: nni_compress
strict: true
theme: {name: readthedocs, highlightjs: false}
validation: {omitted_files: warn, unrecognized_links: warn, anchors: warn}
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            docstring_options: {warn_unknown_params: true, warnings: false}
            heading_level: 3
            merge_init_into_class: true
            separate_signature: true
            show_bases: false
            show_root_heading: true
            show_root_full_path: false
            show_source: false
markdown_extensions: [tables, pymdownx.superfences, {toc: {permalink: true}}]
nav:
  - index.md
  - Using it:
      - choosing.md
      - budgets.md
      - quantizing.md
      - language-models.md
      - experts.md
      - gguf.md
      - vllm.md
      - phones.md
      - quickstart.md
      - shrinking.md
      - deploying.md
      - sparse.md
      - training.md
      - experiments.md
  - Extending it:
      - writing-a-masker.md
      - writing-a-pruner.md
      - writing-a-rounder.md
      - architecture.md
  - Reference:
      - config.md
      - methods.md
      - api.md
      - migrating.md
      - formats.md
      - benchmarks.md
