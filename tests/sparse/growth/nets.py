"""Models written the ways that users write them, and a way to step one through its stages."""

import copy
import itertools

import torch
from torch import nn
from torch.nn import functional as F
from torchvision import models as zoo

from runner.models.zoo import torchvision_model
from runner.sparse.growth.options import GrowthOptions
from runner.sparse.growth.plan import GrowthPlan, Size
from runner.sparse.structure.architecture import apply_architecture
from runner.sparse.structure.trace import Inputs


def count(model):
    return sum(parameter.numel() for parameter in model.parameters())


def from_torchvision(name):
    """A classifier of 32-pixel images. The heaviest keep their classes and layers, with fewer channels."""
    if name == "vit_b_32":
        return zoo.VisionTransformer(32, 16, num_layers=12, num_heads=12, hidden_dim=192, mlp_dim=384, num_classes=10)
    if name == "swin_t":
        return zoo.SwinTransformer([4, 4], 24, [2, 2, 6, 2], [3, 6, 12, 24], window_size=[7, 7], num_classes=10)
    if name == "convnext_tiny":
        groups = [(24, 48, 3), (48, 96, 3), (96, 192, 9), (192, None, 3)]
        return zoo.ConvNeXt([zoo.convnext.CNBlockConfig(*group) for group in groups], 0.1, num_classes=10)
    if name == "vgg11_bn":
        with torch.device("meta"):  # its constructor fixes the classifier at 120 million weights
            model = zoo.vgg11_bn()
        model.features = zoo.vgg.make_layers(zoo.vgg.cfgs["A"], batch_norm=True)
        for place, sizes in {0: (512 * 7 * 7, 64), 3: (64, 64), 6: (64, 10)}.items():
            model.classifier[place] = nn.Linear(*sizes)
        return model
    return torchvision_model(name, (3, 32, 32), 10)


def roughen(model, inputs):
    """Stands in for training: no weight keeps a special starting value, and BatchNorm has seen data."""
    with torch.no_grad():
        for parameter in model.parameters():
            parameter += 0.05 * torch.randn_like(parameter) / parameter[0].numel() ** 0.5
        for module in model.modules():
            if isinstance(module, nn.modules.batchnorm._BatchNorm):
                module.momentum = 0.5
        model.train()(inputs)


def stages(model, inputs, kind, scales=(0.25, 0.5, 1.0), **options):
    """The model at each scale, each grown from the one before with no training in between."""
    sizes = [Size(**dict.fromkeys(kind.split("+"), scale)) for scale in scales]
    defaults = {"width_multiple": 1, "grow_heads": True, "keep_stem": True}
    plan = GrowthPlan(model, Inputs((inputs,)), sizes, GrowthOptions(**defaults | options))

    def built(size, weights):
        small = copy.deepcopy(model)
        apply_architecture(small, plan.architecture(size))
        small.load_state_dict(weights)
        return small

    models = [built(sizes[0], plan.shrink(model.state_dict(), sizes[0]))]
    roughen(models[0], inputs)
    for before, after in itertools.pairwise(sizes):
        models.append(built(after, plan.grow(models[-1].state_dict(), before, after, model.state_dict())))
    return models


def largest_change(models, inputs):
    with torch.no_grad():
        first, *later = (model.eval()(inputs) for model in models)
    assert first.std() > 1e-3
    return max((logits - first).abs().max().item() for logits in later)


class Branches(nn.Module):
    """A concatenation, a depthwise and a grouped convolution, a gate, channel dropout and a flatten."""

    def __init__(self, left=10, right=7):
        super().__init__()
        total = left + right
        self.left = nn.Conv2d(3, left, 3, padding=1)
        self.right = nn.Conv2d(3, right, 1)
        self.norm = nn.BatchNorm2d(total)
        self.depthwise = nn.Conv2d(total, total, 3, padding=1, groups=total)
        self.gate = nn.Sequential(nn.Linear(total, 6), nn.SiLU(), nn.Linear(6, total), nn.Sigmoid())
        self.expand = nn.Sequential(nn.Conv2d(total, 16, 1), nn.PReLU(16), nn.Dropout2d(0.1))
        self.grouped = nn.Conv2d(16, 32, 3, stride=2, groups=2)
        self.head = nn.Linear(32 * 3 * 3, 5)

    def forward(self, x):
        x = self.depthwise(self.norm(torch.cat([self.left(x), self.right(x)], 1)).relu())
        x = x * self.gate(x.mean((2, 3)))[:, :, None, None]
        return self.head(self.grouped(self.expand(x)).tanh().flatten(1))


class Tutorial(nn.Module):
    """The size of its flatten is a literal."""

    def __init__(self):
        super().__init__()
        self.conv1, self.conv2 = nn.Conv2d(3, 8, 3), nn.Conv2d(8, 16, 3)
        self.fc1, self.fc2 = nn.Linear(256, 40), nn.Linear(40, 5)

    def forward(self, x):
        x = F.relu(self.conv2(F.relu(self.conv1(x))))
        return self.fc2(F.relu(self.fc1(x.reshape(-1, 256))))


class SizeInAttribute(Tutorial):
    def __init__(self):
        super().__init__()
        self.flat = 256
        self.unrelated = 16

    def forward(self, x):
        x = F.relu(self.conv2(F.relu(self.conv1(x))))
        return self.fc2(F.relu(self.fc1(x.reshape(-1, self.flat)))) / self.unrelated * 16


class Attention(nn.Module):
    def __init__(self, width, heads):
        super().__init__()
        self.heads, self.head_dim = heads, width // heads
        self.norm = nn.LayerNorm(width)
        self.qkv, self.out = nn.Linear(width, 3 * width), nn.Linear(width, width)

    def forward(self, x):
        batch, tokens, width = x.shape
        parts = self.qkv(self.norm(x)).chunk(3, -1)
        q, k, v = (part.reshape(batch, tokens, self.heads, self.head_dim).transpose(1, 2) for part in parts)
        return self.out(F.scaled_dot_product_attention(q, k, v).transpose(1, 2).reshape(batch, tokens, width))


class Transformer(nn.Module):
    """The parent adds the skip connections, and the embedding is tied to the head."""

    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(11, 48)
        self.layers = nn.ModuleList(Attention(48, 3) for _ in range(4))
        self.head = nn.Linear(48, 11, bias=False)
        self.head.weight = self.embed.weight

    def forward(self, tokens):
        x = self.embed(tokens)
        for layer in self.layers:
            x = x + layer(x)
        return self.head(x.mean(1))


class EndsInRelu(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.layer, self.norm = nn.Linear(width, width), nn.BatchNorm1d(width)

    def forward(self, x):
        return x + self.norm(self.layer(x)).relu()
