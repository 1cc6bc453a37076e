"""What the second release's frozen files belong to. As in `subjects.py`, nothing may be renamed."""

import torch
from torch import nn

import nni_compress as nc
from tests.released import subjects
from tests.released.subjects import wave


@torch.no_grad()
def filled(model):
    """Give a model weights that don't depend on torch's random generator."""
    for index, parameter in enumerate(model.parameters()):
        values = wave(parameter.numel() + index)[index:].view_as(parameter)
        parameter.copy_(values / parameter[0].numel() ** 0.5)
    return model.eval()


def chain():
    """Its first convolution hands on bytes."""
    return nn.Sequential(
        *(nn.Conv2d(3, 16, 3), nn.BatchNorm2d(16), nn.ReLU(), nn.Conv2d(16, 16, 3), nn.ReLU()),
        *(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(16, 4)),
    )


def two_layers():
    return nn.Sequential(nn.Linear(128, 64), nn.ReLU(), nn.Linear(64, 8))


class Residual(nn.Module):
    def __init__(self):
        super().__init__()
        self.inner = nn.Sequential(nn.Linear(16, 32), nn.Tanh(), nn.Linear(32, 16))

    def forward(self, x):
        return x + self.inner(x)


def stack():
    return nn.Sequential(Residual(), Residual(), Residual())


def decoder(kind="llama", **settings):
    from transformers import AutoConfig, AutoModelForCausalLM

    sizes = {"vocab_size": 20, "hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 3}
    heads = {"num_attention_heads": 2, "num_key_value_heads": 2, "tie_word_embeddings": True}
    config = AutoConfig.for_model(kind, **sizes, **heads, **settings, eos_token_id=19)
    return AutoModelForCausalLM.from_config(config)


TOKENS = torch.arange(12).view(2, 6)
OUTLIERS = wave(64, 128) * torch.tensor([50.0] * 2 + [1] * 126)
# For each model: how to build it, and an input.
MODELS = {
    "static": (chain, wave(8, 3, 7, 7)),
    "dynamic": (subjects.convolutions, wave(8, 3, 5, 5)),
    "smoothed": (two_layers, OUTLIERS),
    "four_bits": (two_layers, wave(64, 128)),
    "rounded_outputs": (two_layers, wave(64, 128)),
    "slower": (two_layers, wave(64, 128)),
    "sparse_int8": (two_layers, wave(64, 128)),
    "attention": (subjects.Attention, wave(8, 5, 16)),
    "shallow": (stack, wave(64, 16)),
    "tied": (decoder, TOKENS),
    "experts": (lambda: decoder("mixtral", num_local_experts=4), TOKENS),
    "dropped": (decoder, TOKENS),
    "trimmed": (decoder, TOKENS % 3),
}
IN_TRANSFORMERS = ("tied", "experts", "dropped", "trimmed")


@torch.no_grad()
def run(name, model):
    outputs = model.eval()(MODELS[name][1])
    return getattr(outputs, "logits", outputs)


ROWS = list(wave(256, 16).split(64))
BY_BLOCK = {
    "quantized": lambda folder: nc.quantize(filled(stack()), ROWS[0], ROWS, bits=4, folder=folder),
    "pruned": lambda folder: nc.prune_by_block(
        filled(stack()), ROWS[0], ROWS, [{"op_types": ["Linear"], "pattern": "2:4"}], folder=folder
    ),
}


class Training(subjects.Training):
    """A model, an optimizer and a quantizer."""

    def __init__(self):
        self.model, self.pruner = filled(subjects.mlp()).train(), None
        self.optimizer = torch.optim.SGD(self.model.parameters(), lr=0.1, momentum=0.9)
        entry = {"op_types": ["Linear"], "quant_bits": 4, "quant_types": ["weight", "input"]}
        self.quantizer = nc.QATQuantizer(self.model, [entry], self.optimizer)
        self.parts = {"model": self.model, "optimizer": self.optimizer, "quantizer": self.quantizer}
