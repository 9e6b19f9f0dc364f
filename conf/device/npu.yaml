# An Ascend NPU, through torch_npu. DEVICE_ID in the environment or device.index chooses the card.
kind: npu
tf32: true  # on a card, fp32 convolutions and matrix products may round their inputs to 10 bits
