site_name: Longwatch
site_description: Kubernetes controllers that run on Temporal

theme:
  name: material
  # The default fonts come from another host.
  font: false
  features: [content.code.copy, navigation.footer, navigation.sections, search.highlight]
  palette:
    - {media: "(prefers-color-scheme: light)", scheme: default}
    - {media: "(prefers-color-scheme: dark)", scheme: slate}

extra_css: [site.css]
hooks: [docs/source_pages.py]
exclude_docs: |
  *.py
  __pycache__/
not_in_nav: /source/

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - toc:
      permalink: true
      toc_depth: 3

nav:
  - Start:
      - Introduction: index.md
      - start/tutorial.md
      - start/new-project.md
  - Concepts:
      - concepts/overview.md
      - concepts/guarantees.md
      - concepts/records.md
      - concepts/alternatives.md
  - Write:
      - write/passes.md
      - write/watches.md
      - write/steps.md
      - write/operations.md
      - write/composing.md
      - write/clusters.md
      - write/testing.md
      - write/changing-code.md
      - write/plugin.md
      - write/maintenance.md
      - write/postgres.md
  - Run:
      - run/install.md
      - run/embedded-temporal.md
      - run/monitoring.md
      - run/troubleshooting.md
      - run/temporal-plugins.md
      - run/search-attributes.md
      - run/upgrade.md
      - run/uninstall.md
  - Controllers:
      - controllers/rollout.md
      - "rollout: previews and gates": controllers/rollout-gates.md
      - "rollout: switching operators": controllers/rollout-switching.md
      - controllers/fleet.md
      - controllers/cordon.md
      - controllers/surge.md
      - "surge: generated budgets": controllers/surge-budgets.md
      - controllers/skyhook.md
      - controllers/cloudmap.md
      - controllers/clusterprofile.md
      - controllers/intent.md
  - Reference:
      - reference/api.md
      - reference/flags.md
      - reference/connecting.md
      - reference/temporal-cli.md
      - reference/local-stack.md
      - reference/limits.md
      - reference/performance.md
  - Internals:
      - internals/architecture.md
