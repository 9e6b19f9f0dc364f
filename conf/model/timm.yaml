# Any classifier of timm, such as resnet18.a1_in1k. Needs the timm extra.
defaults: [/settings/model/timm]
