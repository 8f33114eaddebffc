site_name: jaggraph
strict: true
exclude_docs: tools/
use_directory_urls: false
hooks: [docs/tools/hooks.py]
watch: [README.md, CHANGELOG.md, notebooks]
validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

theme:
  name: material
  font: false # so that the site loads nothing from other hosts
  features: [navigation.sections, navigation.footer, content.code.copy, search.highlight]
extra_css: [site.css]

markdown_extensions:
  - tables
  - pymdownx.highlight
  - pymdownx.superfences
  - toc:
      permalink: true
      toc_depth: 3

nav:
  - Start:
      - Overview: index.md
      - Tutorial: tutorial.md
      - concepts.md
      - how-to.md
      - gallery.md
      - migration.md
      - changelog.md
  - Your data:
      - formats.md
      - tables.md
      - splits.md
      - expressions.md
      - batches.md
      - edges.md
      - explode.md
      - statistics.md
      - own-code.md
      - plots.md
  - Training:
      - order.md
      - checkpoints.md
      - workers.md
      - cache.md
      - gpu.md
      - models.md
  - After training:
      - predictions.md
      - serving.md
      - export.md
  - Commands:
      - jaggraph inspect: inspect.md
      - jaggraph convert: convert.md
      - jaggraph-train: hydra.md
      - configs.md
  - Reference:
      - api.md
      - performance.md
  - Notebooks:
      - Graphs: notebook_1_graphs.md
      - Padded batches: notebook_2_dense.md
      - Your own files: notebook_3_your_files.md
      - Edge classification: notebook_4_edges.md
      - Crystals: notebook_5_crystals.md
      - From PyG: notebook_6_from_pyg.md
  - Contributing:
      - architecture.md
      - development.md
