# Each job as a task of a Slurm array. One that times out or is preempted saves, is requeued, and resumes.
defaults:
  - submitit_slurm

partition: null
timeout_min: 240
cpus_per_task: 8
gpus_per_node: null    # null: `devices` GPUs, unless device=cpu or npu. For other cards set `gres`, such as npu:1
mem_gb: 32
signal_delay_s: 120    # the warning before the time limit: enough for a step, a validation and a save
max_num_timeout: 20    # requeues after a time-out
array_parallelism: 16  # jobs at a time
