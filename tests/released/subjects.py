"""The models and pruners that the frozen files belong to.

A user builds these in their own code before loading a file, so they use the public interface alone.
The pickles name the classes in this module, which therefore must not be moved or renamed.
"""

import torch
from torch import nn
from torch.nn import functional as F
from torch.nn.utils import prune

import nni_compress as nc


class Attention(nn.Module):
    """Self-attention with a fused projection, and then cross-attention with separate ones."""

    def __init__(self):
        super().__init__()
        layer = nn.TransformerEncoderLayer(16, 4, 32, batch_first=True)
        self.encoder = nn.TransformerEncoder(layer, 1)
        self.cross = nn.MultiheadAttention(16, 2, kdim=6, vdim=6, batch_first=True)

    def forward(self, x):
        return self.cross(self.encoder(x), x[..., :6], x[..., 6:12], need_weights=False)[0]


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm, self.head = nn.LSTM(6, 8, 2, batch_first=True), nn.Linear(8, 3)

    def forward(self, x):
        return self.head(self.lstm(x)[0])


class OwnSizes(nn.Module):
    """It has size attributes of its own, a buffer outside the `state_dict`, and a bare layer."""

    def __init__(self):
        super().__init__()
        self.widths = [8, 12]
        self.first, self.last = nn.Linear(6, 20), nn.Linear(20, 3, bias=False)
        self.register_buffer("offset", torch.rand(3), persistent=False)

    def forward(self, x):
        left, right = self.first(x).split(self.widths, -1)
        return self.last(torch.cat([left.sigmoid(), right.tanh()], -1)) + self.offset


def convolutions():
    return nn.Sequential(
        nn.Conv2d(3, 8, 3, padding=1),
        nn.BatchNorm2d(8),
        nn.ReLU(),
        nn.Conv2d(8, 8, 3, padding=1, groups=8),
        nn.Conv2d(8, 8, 1),
        nn.PReLU(8),
        nn.ConvTranspose2d(8, 4, 2, groups=2),
        nn.Conv2d(4, 2, 1),
    )


def wide():
    """Large enough for the sparse kernel to be faster than the dense one."""
    return nn.Sequential(
        nn.Conv1d(256, 256, 1), nn.ReLU(), nn.Linear(256, 256), nn.ReLU(), nn.Linear(256, 2)
    )


def llama():
    from transformers import LlamaConfig, LlamaForCausalLM

    sizes = {"vocab_size": 20, "hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 1}
    return LlamaForCausalLM(LlamaConfig(num_attention_heads=4, tie_word_embeddings=True, **sizes))


def mlp():
    return nn.Sequential(nn.Linear(6, 16), nn.BatchNorm1d(16), nn.ReLU(), nn.Linear(16, 4))


def wave(*shape):
    """Varied numbers that don't depend on torch's random generator."""
    return torch.arange(torch.Size(shape).numel()).double().square().sin().float().view(shape)


# For each model: how to build it, and an input.
MODELS = {
    "attention": (Attention, wave(2, 5, 16)),
    "recurrent": (Recurrent, wave(2, 5, 6)),
    "own_sizes": (OwnSizes, wave(4, 6)),
    "convolutions": (convolutions, wave(2, 3, 5, 5)),
    "llama": (llama, torch.arange(12).view(2, 6)),
    "masked": (mlp, wave(4, 6)),
    "bfloat16": (mlp, wave(4, 6).bfloat16()),
    "sparse": (wide, wave(1, 256, 256)),
    "sparse_without_kernel": (wide, wave(1, 256, 256)),
}


@torch.no_grad()
def run(name, model):
    outputs = model.eval()(MODELS[name][1])
    return getattr(outputs, "logits", outputs)


BATCHES = list(zip(wave(48, 6).split(24), (torch.arange(48) % 4).split(24), strict=True))
FIRST = {"op_names": ["0"]}
GRADUAL = FIRST | {"initial_sparsity": 0.25, "final_sparsity": 0.5, "end_step": 5, "frequency": 2}
MASKERS = """level random l1 l2 ln fpgm random_filter taylorfo apoz mean_activation
wanda sparsegpt refit refit_filter"""

# For each pruner: its class, its config entry and its other arguments.
PRUNERS = {
    name: (nc.AGPPruner, GRADUAL, {"pruning_algorithm": name, "statistics_batch_num": 2})
    for name in MASKERS.split()
} | {
    "nearly_diagonal": (nc.OneshotPruner, FIRST, {"pruning_algorithm": "nearly_diagonal"}),
    "torch_method": (nc.AGPPruner, GRADUAL, {"pruning_algorithm": prune.L1Unstructured}),
    "slim": (nc.SlimPruner, {"op_types": ["default"], "sparsity": 0.5}, {}),
    "blocks": (nc.LevelPruner, FIRST | {"sparsity": 0.5, "block_shape": [2, 2]}, {}),
    "regrow": (nc.AGPPruner, GRADUAL, {"regrow": True}),
    "lottery": (nc.LotteryTicketPruner, FIRST | {"sparsity": 0.6, "prune_iterations": 2}, {}),
}


class Training:
    """A model, an optimizer and a pruner. The frozen states are from after step `STOP`."""

    STOP, END = 3, 8

    def __init__(self, name):
        kind, entry, arguments = PRUNERS[name]
        self.model = mlp()
        self.optimizer = torch.optim.SGD(self.model.parameters(), lr=0.1, momentum=0.9)
        self.pruner = kind(
            self.model, [entry], optimizer=self.optimizer, dummy_input=BATCHES[0][0], **arguments
        )
        self.parts = {"model": self.model, "optimizer": self.optimizer, "pruner": self.pruner}

    def advance(self, steps):
        for step in steps:
            if isinstance(self.pruner, nc.LotteryTicketPruner) and step in (0, 2, 5):
                self.pruner.prune_iteration_start()
            inputs, labels = BATCHES[step % 2]
            self.optimizer.zero_grad()
            F.cross_entropy(self.model(inputs), labels).backward()
            self.optimizer.step()
