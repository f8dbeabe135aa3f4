site_name: spanmem
site_description: GPUs, host memory and disks as one memory
site_dir: build/site
use_directory_urls: false  # so that the site opens from a disk
hooks: [tools/pages.py]  # which also makes the menu
extra_css: [wide.css]

theme:
  name: material
  font: false
  features: [navigation.tabs, content.code.copy, search.highlight]
  palette:
    - {media: "(prefers-color-scheme: light)", scheme: default, primary: teal}
    - {media: "(prefers-color-scheme: dark)", scheme: slate, primary: teal}

validation:
  omitted_files: warn
  unrecognized_links: warn
  anchors: warn

markdown_extensions:
  - attr_list
  - mkdocs-click
  - pymdownx.highlight:
      extend_pygments_lang: [{name: console, lang: bash}]  # the commands have no prompt
  - pymdownx.superfences:
      custom_fences:
        - name: mermaid
          class: mermaid
          format: !!python/name:pymdownx.superfences.fence_code_format
  - toc: {permalink: true}

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [src]
          options:
            allow_inspection: false
            docstring_style: null
            extensions: [tools/public.py]
            filters: ["!^_"]
            inherited_members: true
            line_length: 88
            members_order: source
            merge_init_into_class: true
            separate_signature: true
            show_attribute_values: false
            show_bases: false
            show_if_no_docstring: true
            show_labels: false
            show_symbol_type_heading: true
            show_root_heading: true
            show_signature_annotations: true
            show_source: false
            signature_crossrefs: true
