"""PyTorch networks that differ in kind, with seeded random weights, and their quantisation."""

from functools import partial

import torch
import torch.nn.functional as F
from executorch.backends.arm.quantizer import (
    EthosUQuantizer,
    get_symmetric_a16w8_quantization_config,
    get_symmetric_quantization_config,
)
from torch import nn
from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_pt2e

CALIBRATION_INPUTS = 4


def conv(inputs, outputs, size=3, stride=1, groups=1, activation=nn.ReLU):
    layer = nn.Conv2d(inputs, outputs, size, stride, size // 2, groups=groups)
    return nn.Sequential(layer, activation()) if activation else layer


class SqueezeAndExcite(nn.Module):
    """Two blocks in the manner of MobileNetV3 and EfficientNet."""

    shapes = ((1, 3, 64, 64),)

    def __init__(self):
        super().__init__()
        self.stem = conv(3, 16, stride=2, activation=nn.Hardswish)
        self.expand = nn.ModuleList(
            nn.Sequential(conv(16, 48, 1, activation=act), conv(48, 48, k, 1, 48, activation=act))
            for k, act in ((3, nn.Hardswish), (5, nn.SiLU))
        )
        self.gates = nn.ModuleList(
            nn.Sequential(conv(48, 12, 1), conv(12, 48, 1, activation=act))
            for act in (nn.Hardsigmoid, nn.Sigmoid)
        )
        self.project = nn.ModuleList(conv(48, 16, 1, activation=None) for _ in range(2))
        self.head = nn.Linear(16, 10)

    def forward(self, x):
        x = self.stem(x)
        for expand, gate, project in zip(self.expand, self.gates, self.project, strict=True):
            y = expand(x)
            x = x + project(y * gate(y.mean((2, 3), keepdim=True)))
        return self.head(x.mean((2, 3)))


class Dilated(nn.Module):
    """Causal, gated convolutions over time."""

    shapes = ((1, 8, 256),)
    dilations = (1, 2, 4, 8)

    def __init__(self):
        super().__init__()
        self.stem, self.head = nn.Conv1d(8, 24, 1), nn.Conv1d(24, 4, 5, stride=2)
        self.filters = nn.ModuleList(nn.Conv1d(24, 48, 3, dilation=d) for d in self.dilations)

    def forward(self, x):
        x = F.leaky_relu(self.stem(x), 0.1)
        for dilation, layer in zip(self.dilations, self.filters, strict=True):
            signal, gate = layer(F.pad(x, (2 * dilation, 0))).chunk(2, 1)
            x = x + torch.tanh(signal) * torch.sigmoid(gate)
        return self.head(x)


class Upsampling(nn.Module):
    """A decoder that doubles its maps in four ways."""

    shapes = ((1, 16, 6, 8),)

    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(
            nn.ConvTranspose2d(16, 32, 4, 2, 1),
            nn.ReLU(),
            nn.Upsample(scale_factor=2),
            conv(32, 16),
            nn.Upsample(scale_factor=2, mode="bilinear"),
            conv(16, 12, activation=nn.Tanh),
            nn.PixelShuffle(2),
        )

    def forward(self, x):
        return self.layers(x)


class TwoWays(nn.Module):
    """An image and a vector in; a map and class probabilities out."""

    shapes = ((1, 3, 40, 48), (1, 12))

    def __init__(self):
        super().__init__()
        self.image = nn.Sequential(conv(3, 16), nn.MaxPool2d(3, 2, 1), conv(16, 24))
        self.gain, self.offset = nn.Linear(12, 24), nn.Linear(12, 24)
        self.map = nn.Sequential(nn.AvgPool2d(3, 1, 1), conv(24, 2, 1, activation=nn.Sigmoid))
        self.classes = nn.Sequential(nn.AvgPool2d(4), nn.Flatten(), nn.Linear(24 * 5 * 6, 7))

    def forward(self, image, vector):
        gain, offset = (layer(vector)[..., None, None] for layer in (self.gain, self.offset))
        x = F.relu(self.image(image) * gain - offset)
        return self.map(x), torch.softmax(self.classes(x), -1)


class Grouped(nn.Module):
    """A ResNeXt block, then ShuffleNet's exchange of channels."""

    shapes = ((1, 4, 33, 33),)

    def __init__(self):
        super().__init__()
        self.stem = conv(4, 32, stride=2, groups=2)
        self.block = nn.Sequential(conv(32, 64, 1), conv(64, 64, groups=4), conv(64, 32, 1, 1, 2))
        self.after = nn.Sequential(conv(32, 64, 3, 2, 32), conv(64, 16, 1, 1, 2, activation=None))

    def forward(self, x):
        x = self.stem(x)
        x = x + self.block(x)
        return self.after(x.unflatten(1, (4, 8)).transpose(1, 2).flatten(1, 2))


class Streaming(nn.Module):
    """It keeps its last frames in a buffer."""

    shapes = ((1, 8, 1),)

    def __init__(self):
        super().__init__()
        self.conv = nn.Conv1d(8, 8, 4)
        self.register_buffer("history", torch.zeros(1, 8, 3))

    def forward(self, frame):
        window = torch.cat([self.history, frame], 2)
        self.history.copy_(window[:, :, 1:])
        return self.conv(window)


class Encoder(nn.Module):
    """From tokens, through two layers of a transformer, to class scores."""

    shapes, vocabulary = ((1, 16),), 200

    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(self.vocabulary, 32)
        self.positions = nn.Parameter(torch.randn(1, 16, 32) / 10)
        layer = nn.TransformerEncoderLayer(32, 2, 64, dropout=0.0, batch_first=True)
        self.layers = nn.TransformerEncoder(layer, 2, enable_nested_tensor=False)
        self.head = nn.Linear(32, 8)

    def forward(self, tokens):
        return self.head(self.layers(self.embed(tokens) + self.positions).mean(1))


class Branching(nn.Module):
    """The input decides what lies between two convolutions. ExecuTorch takes none in a branch."""

    shapes = ((1, 8, 16, 16),)

    def __init__(self):
        super().__init__()
        self.first, self.last = conv(8, 8), conv(8, 8, activation=None)

    def forward(self, x):
        is_bright = x.sum() > 0
        return self.last(
            torch.cond(is_bright, lambda y: y * y + y, lambda y: y.tanh(), [self.first(x)])
        )


ONLY_U85 = {"encoder": Encoder, "branching": Branching}
NETWORKS = {
    "squeeze_and_excite": SqueezeAndExcite,
    "dilated": Dilated,
    "upsampling": Upsampling,
    "two_ways": TwoWays,
    "grouped": Grouped,
    "streaming": Streaming,
    **ONLY_U85,
}


def quantised(network, compile_spec, wide=False):
    """The exported program of a new `network`, in 8 bits, or in 16x8 if `wide`."""
    torch.manual_seed(0)
    model = network().eval()
    noise = torch.randn
    if hasattr(model, "vocabulary"):
        noise = partial(torch.randint, model.vocabulary, dtype=torch.int32)
    samples = [tuple(map(noise, model.shapes)) for _ in range(CALIBRATION_INPUTS)]
    config = get_symmetric_a16w8_quantization_config if wide else get_symmetric_quantization_config
    quantizer = EthosUQuantizer(compile_spec)
    quantizer.set_global(config())
    graph = torch.export.export(model, samples[0]).module(check_guards=False)
    if network is Branching:  # only this private method quantises the branches, each on a sample
        both = [tuple(x + offset for x in samples[0]) for offset in (-0.2, 0.2)]
        with torch.no_grad():
            return torch.export.export(quantizer._quantize_with_submodules(graph, both), samples[0])
    graph = prepare_pt2e(graph, quantizer)
    with torch.no_grad():
        for inputs in samples:
            graph(*inputs)
    return torch.export.export(convert_pt2e(graph), samples[0])
