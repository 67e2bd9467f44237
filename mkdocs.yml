# `make docs` builds the manual into site/. tools/docs/hooks.py lays the site out like the
# repository, so the paths in `nav` start at the repository's root.
site_name: vlc_mm
strict: true
use_directory_urls: false  # So that links also work from disk. Only the search needs a server.
hooks: [tools/docs/hooks.py]
watch: [README.md, CONTRIBUTING.md, configs/README.md]

nav:
  - Home: README.md
  - docs/how-it-works.md
  - docs/install.md
  - Tutorials:
      - docs/tutorials/fine-tune.md
      - docs/tutorials/label.md
      - docs/tutorials/slurm.md
      - docs/tutorials/add-a-task.md
      - docs/tutorials/add-a-format.md
  - Use a model:
      - docs/inference.md
      - docs/demo.md
      - docs/pictures.md
      - docs/checkpoints.md
      - docs/export.md
  - Train a model:
      - docs/data.md
      - docs/grounding-data.md
      - docs/training.md
      - docs/lora.md
      - docs/gpus.md
      - docs/cluster.md
      - docs/composition.md
  - Tasks:
      - docs/grounding.md
      - docs/tasks.md
      - docs/captioning.md
  - Results:
      - docs/results.md
      - docs/benchmarks.md
      - docs/paper.md
  - Reference:
      - docs/reference/commands.md
      - configs/README.md
      - docs/reference/api.md
      - docs/reference/models.md
      - docs/reference/datasets.md
      - docs/reference/formats.md
      - docs/reference/engine.md
      - docs/reference/metrics.md
      - docs/reference/stored-formats.md
  - Development:
      - docs/architecture.md
      - CONTRIBUTING.md

# With `strict`, each of these warnings fails the build.
validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

theme:
  name: material
  font: false  # It would come from the network.
  features: [content.code.copy, navigation.footer, navigation.sections]
  palette:
    - media: '(prefers-color-scheme: light)'
      scheme: default
    - media: '(prefers-color-scheme: dark)'
      scheme: slate
extra_css: [assets/site.css]

markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - toc:
      permalink: true
      toc_depth: 3
      # The same anchors as on GitHub.
      slugify: !!python/object/apply:pymdownx.slugs.slugify {kwds: {case: lower}}

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            allow_inspection: false
            docstring_options:
              ignore_init_summary: true
              returns_multiple_items: false
              returns_named_value: false
              warn_missing_types: false
              # A class may describe an argument that it passes on through **kwargs.
              warn_unknown_params: false
            filters: ['!^_']
            line_length: 88
            members_order: source
            merge_init_into_class: true
            separate_signature: true
            show_root_full_path: false
            show_root_heading: true
            show_source: false
