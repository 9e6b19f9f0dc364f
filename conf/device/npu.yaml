# An Ascend NPU, through torch_npu. DEVICE_ID in the environment or device.index chooses the card.
defaults: [/settings/device/npu]
