# Any classifier of timm, such as resnet18.a1_in1k. Needs the timm extra.
kind: timm
name: null
pretrained: false  # the publisher's weights and preprocessing
