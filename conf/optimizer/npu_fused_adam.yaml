# torch_npu's NpuFusedAdam: the updates of adam in a few kernels. Needs device=npu.
kind: npu_fused_adam
lr: 1.0e-3
betas: [0.9, 0.999]
eps: 1.0e-8
weight_decay: 0.0  # added to the gradient
decay_norms: true  # false: no weight decay on normalisation layers
decay_biases: true  # false: none on biases
