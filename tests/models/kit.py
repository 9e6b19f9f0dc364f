"""The smallest member of each family, with the smallest images that it takes."""

from runner.config.catalog import option_values, plain_option
from runner.config.groups import GROUPS
from runner.config.schema import Config
from runner.run.request import new_request
from runner.utils.typed import default_values

TORCHVISION = {
    **{"alexnet": 63, "inception_v3": 75, "maxvit_t": 224, "squeezenet1_1": 17, "googlenet": 16},
    **dict.fromkeys(["convnext_tiny", "densenet121", "swin_v2_t", "vgg11", "vit_b_32"], 32),
    **dict.fromkeys(["efficientnet_b0", "mnasnet0_5", "mobilenet_v2", "mobilenet_v3_small"], 8),
    **dict.fromkeys(["regnet_y_400mf", "resnet18", "shufflenet_v2_x0_5"], 8),
}
TIMM = {
    **dict.fromkeys(["resnet10t", "resnetv2_18", "resnest14d", "regnety_002", "test_nfnet", "repvgg_a0"], 32),
    **dict.fromkeys(["tf_efficientnet_lite0", "mobilenetv4_conv_small_050", "ghostnet_050", "cs3darknet_s"], 32),
    **dict.fromkeys(["convnextv2_atto", "inception_next_atto", "hrnet_w18_small", "edgenext_xx_small"], 32),
    **dict.fromkeys(["deit_tiny_distilled_patch16_224", "test_vit4", "xcit_nano_12_p16_224", "pvt_v2_b0"], 32),
    **dict.fromkeys(["swin_tiny_patch4_window7_224", "coatnet_pico_rw_224", "levit_128s", "repvit_m0_9"], 32),
    **dict.fromkeys(["mobilevit_xxs", "efficientvit_b0", "efficientformerv2_s0", "fastvit_t8"], 32),
    **dict.fromkeys(["poolformer_s12", "gmixer_12_224", "tiny_vit_5m_224"], 32),
    "eva02_tiny_patch14_224": 28,
}


def request(folder, settings):
    """As the command line would, without the time that Hydra takes."""
    settings = {"workers": 0, "device": "cpu", "amp": "O0", "batch_size": 4, **settings}
    values = default_values(Config) | {it: option_values(it, settings.get(it, plain_option(it))) for it in GROUPS}
    for key in settings.keys() - GROUPS.keys():
        group, _, name = key.rpartition(".")
        (values[group] if group else values)[name] = settings[key]
    return new_request(values, [f"{key}={value}" for key, value in settings.items()], folder)
