site_name: pyg_sage_ext
site_description: Fast, repeatable GraphSAGE for PyTorch Geometric
site_dir: build/site
strict: true
hooks: [docs/site_pages.py]
exclude_docs: |
  site_pages.py
  __pycache__/

theme:
  name: readthedocs

nav:
  - Home: index.md
  - With a PyG model:
      - own-models.md
      - drop-in.md
      - sampling.md
      - examples.md
  - With tables:
      - tutorial.md
      - tutorial-node-types.md
      - time.md
      - recommendations.md
      - tasks.md
      - serving.md
  - Speed and scale:
      - performance.md
      - scaling.md
      - gpu.md
      - benchmarks.md
  - Comparisons:
      - paper.md
      - features.md
  - Reference:
      - command.md
      - training.md
      - files.md
      - results.md
      - columns.md
      - node-types.md
      - model-file.md
      - reference.md
  - Development:
      - architecture.md
      - contributing.md

validation:
  omitted_files: warn
  unrecognized_links: warn
  anchors: warn

markdown_extensions:
  - admonition
  - pymdownx.superfences  # code blocks inside lists
  - pymdownx.highlight: {use_pygments: false}

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            docstring_options:
              returns_multiple_items: false
              returns_named_value: false
              warn_missing_types: false
            docstring_section_style: list
            heading_level: 3
            members_order: source
            separate_signature: true
            show_bases: false
            show_root_full_path: false
            show_root_heading: true
            show_source: false
