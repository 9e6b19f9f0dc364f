# Each setting's default is on its options class: see runner/config/schema.py, or run with --cfg job.
defaults:
  - settings/run
  - _self_
  - model: auto
  - dataset: sample
  - optimizer: auto
  - scheduler: auto
  - amp: auto
  - device: auto
  - sparse: auto
  - task: classification
  - logger: none
  - recipe: null
  # A recipe's values for a group reach only the options that they suit (runner/config/recipes.py).
  - optional recipe_values/model@model: ${recipe}-${model}
  - optional recipe_values/dataset@dataset: ${recipe}-${dataset}
  - optional recipe_values/optimizer@optimizer: ${recipe}-${optimizer}
  - optional recipe_values/scheduler@scheduler: ${recipe}-${scheduler}
  - optional recipe_values/amp@amp: ${recipe}-${amp}
  - optional recipe_values/device@device: ${recipe}-${device}
  - optional recipe_values/sparse@sparse: ${recipe}-${sparse}
  - optional recipe_values/task@task: ${recipe}-${task}
  - optional recipe_values/logger@logger: ${recipe}-${logger}
  - optional hydra/sweep: default
  - search: null
  - override hydra/job_logging: none
  - override hydra/hydra_logging: none

# conf/presets.yaml chooses these, once the data is known.
preset: auto
epochs: auto
batch_size: auto
label_smoothing: auto
freeze_norm_stats: auto

hydra:
  run:
    dir: outputs/${now:%Y-%m-%d_%H-%M-%S}_${run_id:}
  # The runner writes .hydra/ itself, after it has checked that the folder is free.
  output_subdir: null
  job:
    name: runner
    chdir: false
