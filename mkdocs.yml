site_name: varkit
site_description: Tell whether a policy-gradient estimator is better, and why
use_directory_urls: false
hooks: [docs/hooks.py]
extra_css: [docs/style.css]
watch: [README.md, varkit]

theme:
  name: material
  font: false
  features: [content.code.copy, navigation.sections, navigation.footer]

nav:
  - Start:
      - Overview: README.md
      - Tutorial: docs/tutorial.md
      - The three terms: docs/terms.md
      - Recipes: docs/recipes.md
      - docs/glossary.md
  - Guides:
      - Assess: docs/assess.md
      - Agents: docs/agents.md
      - Report: docs/report.md
      - Trials: docs/trials.md
      - docs/policies.md
      - docs/environments.md
      - docs/estimators.md
      - Noise meter: docs/meter.md
      - docs/language-models.md
      - TRL and varkit lm: docs/trl.md
      - Exact problems: docs/problems.md
      - docs/studies.md
  - Reference:
      - docs/command-line.md
      - docs/reference.md
      - docs/results.md
      - docs/methods.md
  - About:
      - docs/findings.md
      - docs/performance.md
      - Advice benchmark: docs/advice-benchmark.md
      - docs/architecture.md
      - CHANGELOG.md

validation:
  anchors: warn
  omitted_files: warn

markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - toc: {permalink: true, toc_depth: 3}

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            heading_level: 3
            show_root_heading: true
            show_source: false
            show_signature_annotations: true
            separate_signature: true
            line_length: 100
            show_labels: false
            docstring_section_style: list
            docstring_options: {returns_multiple_items: false, returns_named_value: false}
            members_order: source
            filters: ["!^_"]
