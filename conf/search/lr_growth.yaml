# @package _global_
# An Optuna search over the learning rate and the growth schedule: python -m runner -m search=lr_growth
defaults:
  - override /sparse: width
  - override /hydra/sweeper: optuna

epochs: 8
dataset:
  val_fraction: 0.1  # choose on a part of the training data, and keep the held-out split for test_acc1

hydra:
  sweeper:
    n_trials: 20
    n_jobs: 1  # trials asked for at a time; raise it together with a parallel launcher's
    sampler:
      n_startup_trials: 6  # random ones, before the results steer the search
    params:  # a key on the command line replaces its line here
      optimizer.lr: tag(log, interval(0.01, 0.5))
      sparse.epochs_each_stage: choice([1,1,-1], [2,2,-1], [3,3,-1], [5,2,-1], [2,4,-1])
