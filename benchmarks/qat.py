"""Four-bit weights on Fashion-MNIST, rounded after training and with `QATQuantizer`.

python benchmarks/qat.py FASHION_MNIST

The network is narrow and depthwise, and has one scale for each filter. So that the extra epochs
aren't mistaken for a gain, the dense model trains for them too.
"""

import copy
import gzip
import sys
import warnings
from pathlib import Path

import numpy as np
import torch
from torch import nn
from torch.nn import functional as F

import nni_compress as nc

CONFIG = [{"op_types": ["default"], "quant_bits": 4, "group_size": None}]


def read(folder, part):
    def array(name, header):
        data = gzip.decompress(Path(folder, f"{part}-{name}-ubyte.gz").read_bytes())
        return torch.tensor(np.frombuffer(data, np.uint8, offset=header))

    return array("images-idx3", 16).view(-1, 1, 28, 28) / 255, array("labels-idx1", 8).long()


def network():
    def convolution(inputs, outputs, size, stride=1, groups=1):
        layer = nn.Conv2d(inputs, outputs, size, stride, size // 2, groups=groups, bias=False)
        return [layer, nn.BatchNorm2d(outputs), nn.ReLU()]

    layers = convolution(1, 4, 3, 2)
    for inputs, outputs, stride in [(4, 8, 2), (8, 8, 1), (8, 16, 2)]:
        layers += convolution(inputs, inputs, 3, stride, inputs) + convolution(inputs, outputs, 1)
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(16, 10))


def train(model, images, labels, epochs, rate):
    optimizer, steps = torch.optim.AdamW(model.parameters()), -(-len(images) // 128)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, rate, epochs * steps)
    for _ in range(epochs):
        for batch in torch.randperm(len(images)).split(128):
            optimizer.zero_grad()
            F.cross_entropy(model.train()(images[batch]), labels[batch]).backward()
            optimizer.step()
            schedule.step()
    return model.eval()


def main(folder):
    torch.manual_seed(0)
    data, (images, labels) = read(folder, "train"), read(folder, "t10k")
    first, batches = train(network(), *data, 3, 2e-2), data[0][:1024].split(128)
    models = {"dense": train(copy.deepcopy(first), *data, 2, 5e-3)}
    models["nearest, without data"] = nc.quantize(
        models["dense"], batches[0], config_list=CONFIG
    ).model
    for name in ("nearest", "gptq", "refit"):
        options = {"algorithm": name, "config_list": CONFIG, "activations": "static"}
        models[name] = nc.quantize(models["dense"], batches[0], batches, **options).model
    quantizer = nc.QATQuantizer(first, CONFIG, dummy_input=batches[0])
    models["QAT, simulated"] = train(quantizer.compress(), *data, 2, 5e-3)
    models["QAT, converted"] = quantizer.convert().model
    for name, model in models.items():
        with torch.no_grad():
            print(f"| {name} | {100 * (model(images).argmax(1) == labels).float().mean():.2f} |")


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    main(sys.argv[1])
