# The first that is present of npu, cuda, mps and cpu.
defaults: [/settings/device/auto]
