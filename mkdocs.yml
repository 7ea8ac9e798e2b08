site_name: trackhub
site_description: Log from any trainer to any experiment tracker.
strict: true
hooks: [docs/site_files.py]
validation:
  omitted_files: warn
  anchors: warn

theme:
  name: material
  # The reader's own fonts, so that the site needs no network.
  font: false
  features: [content.code.copy, navigation.sections, search.highlight]
  palette:
    - media: "(prefers-color-scheme: light)"
      scheme: default
    - media: "(prefers-color-scheme: dark)"
      scheme: slate

markdown_extensions:
  - pymdownx.superfences
  - toc: { permalink: true }

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            members_order: source
            merge_init_into_class: true
            show_if_no_docstring: true
            show_signature_annotations: true
            show_source: false
            filters: ["!^_"]

nav:
  - README.md
  - Guide:
      - docs/tutorial.md
      - docs/concepts.md
      - docs/which-run.md
      - docs/training.md
      - docs/many-processes.md
      - docs/values.md
      - docs/callbacks.md
      - docs/capturing.md
      - docs/importing.md
      - docs/migrating.md
      - docs/reliability.md
      - docs/recipes.md
      - docs/post-training.md
      - docs/shipping.md
      - docs/troubleshooting.md
      - docs/plugins.md
  - Trackers:
      - docs/trackers.md
      - DVCLive: plugins/dvclive/README.md
      - MLflow: plugins/mlflow/README.md
      - TensorBoard: plugins/tensorboard/README.md
      - trackio: plugins/trackio/README.md
      - Weights & Biases: plugins/wandb/README.md
      - Webhook: plugins/webhook/README.md
  - Frameworks:
      - docs/trainers.md
      - docs/trainers/accelerate.md
      - docs/trainers/boosting.md
      - docs/trainers/estimator.md
      - docs/trainers/fedbiomed.md
      - docs/trainers/flax.md
      - docs/trainers/keras.md
      - docs/trainers/lightning.md
      - docs/trainers/mindspore.md
      - docs/trainers/optuna.md
      - docs/trainers/ray.md
      - docs/trainers/torchrun.md
      - docs/trainers/transformers.md
      - docs/trainers/trl.md
      - docs/trainers/ultralytics.md
  - Reference:
      - docs/reference/trackhub.md
      - docs/reference/callbacks.md
      - docs/reference/plugin-contract.md
      - docs/reference/hooks.md
      - docs/reference/plugin.md
      - docs/reference/sources.md
      - docs/cli.md
      - docs/journal.md
      - docs/performance.md
  - Project:
      - CHANGELOG.md
      - CONTRIBUTING.md
