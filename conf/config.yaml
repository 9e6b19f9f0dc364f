defaults:
  - shared_defaults
  - _self_
  - model: convnet
  - dataset: sample
  - optimizer: sgd
  - scheduler: cosine
  - amp: auto
  - device: auto
  - sparse: none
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

mode: train                # train, eval, predict, plan, export or check
resume: null               # a run folder, a checkpoint or a sweep's folder
weights: null              # a file to evaluate, export or start from
inputs: null               # predict: an image, or a folder of them at any depth

epochs: 6
steps: null                # a budget in optimizer steps, instead of epochs
start_epoch: 0             # epochs to count as done, to take over another tool's run from weights=
batch_size: 64             # samples per optimizer step, over all ranks
accumulate: 1              # micro-batches per step
clip_grad_norm: null
label_smoothing: 0.0
freeze: []                 # parts to leave untrained, by name or wildcard; "!name" makes an exception
seed: 0

ema:
  decay: null              # per update; null keeps no average
  every: 1                 # steps between updates
  warmup_epochs: 0         # until then the average is a copy of the weights

early_stopping:
  patience: null           # epochs without a better objective; null trains to the end

check:
  only: []                 # mode=check: the checks to run, such as [amp,speed]; none: all

workers: null              # data-loading processes per rank; null: the rank's cores, 64 at most
devices: 1                 # processes on this machine
sync_batchnorm: false
compile: false             # true, or a mode of torch.compile such as max-autotune

checkpoint_every: null     # also save within an epoch, every so many minutes
log_every: 50              # steps between points of the loss curve, each a host sync
limit_train_batches: null  # caps per epoch, for trial runs
limit_val_batches: null
objective: null            # chooses the best checkpoint and ranks a sweep; null: the task's headline
config_dir: null           # where a user's classes are imported from; --config-dir sets it

hydra:
  run:
    dir: outputs/${now:%Y-%m-%d_%H-%M-%S}_${run_id:}
  # The runner writes .hydra/ itself, after it has checked that the folder is free.
  output_subdir: null
  job:
    name: runner
    chdir: false
