site_name: flash_attn_func
site_dir: build/site
use_directory_urls: false  # so that the site also opens from the disk
strict: true
validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn
exclude_docs: |
  *.py
  __pycache__/
not_in_nav: source/
hooks: [docs/repository_links.py]

theme:
  name: material
  font: false  # web fonts would need the network
  features: [content.code.copy, navigation.footer, navigation.sections]
extra_css: [style.css]

markdown_extensions:
  - admonition
  - pymdownx.highlight
  - pymdownx.superfences
  - toc: {permalink: true}

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            docstring_options: {returns_multiple_items: false, returns_named_value: false}
            docstring_section_style: list
            extensions: [docs/docstring_examples.py]
            line_length: 88
            members_order: source
            merge_init_into_class: true
            separate_signature: true
            show_bases: false
            show_root_full_path: false
            show_root_heading: true
            show_signature_annotations: true
            show_source: false

nav:
  - Home: README.md
  - Guide:
      - recipes.md
      - exact.md
      - errors.md
      - migration.md
      - transforms.md
      - mods.md
      - compile.md
      - distributed.md
      - nnscaler-slapo.md
  - API:
      - api.md
      - api/attention.md
      - api/tools.md
      - api/integrations.md
      - api/flash-attn.md
      - api/reference.md
  - Kernels and speed:
      - backends.md
      - native-cpu.md
      - triton.md
      - checking.md
      - benchmarks.md
  - Development:
      - architecture.md
      - function.md
      - derivatives.md
      - contributing.md
      - Changelog: CHANGELOG.md
