# torch_npu's NpuFusedSGD: the updates of sgd in a few kernels. Needs device=npu.
defaults: [/settings/optimizer/npu_fused_sgd]
