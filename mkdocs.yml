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
      - gallery.md
      - how-to.md
      - migration.md
      - changelog.md
  - Reference:
      - formats.md
      - tables.md
      - expressions.md
      - batches.md
      - own-code.md
      - order.md
      - workers.md
      - cache.md
      - predictions.md
      - models.md
      - serving.md
      - export.md
      - jaggraph inspect: inspect.md
      - jaggraph convert: convert.md
      - jaggraph-train: hydra.md
      - configs.md
      - api.md
      - performance.md
  - Notebooks:
      - Graphs: notebook_1_graphs.md
      - Dense models: notebook_2_dense.md
      - Your own files: notebook_3_your_files.md
      - Edge classification: notebook_4_edges.md
      - Crystals: notebook_5_crystals.md
      - From PyG: notebook_6_from_pyg.md
  - Contributing:
      - architecture.md
      - development.md
