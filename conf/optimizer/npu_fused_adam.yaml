# torch_npu's NpuFusedAdam: the updates of adam in a few kernels. Needs device=npu.
defaults: [/settings/optimizer/npu_fused_adam]
