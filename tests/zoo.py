"""Well-known architectures with random weights, set up so that a wrong cut shows."""

import torch
from torch import nn
from torch.nn import functional as F

from nni_compress.execution.outputs import output_tensors

TORCHVISION = [
    *("resnet18", "resnet50", "vgg11_bn", "mobilenet_v2", "mobilenet_v3_small", "efficientnet_b0"),
    *("densenet121", "googlenet", "squeezenet1_1", "shufflenet_v2_x1_0", "regnet_y_400mf"),
    *("resnext50_32x4d", "convnext_tiny", "vit_b_16", "swin_t"),
    *("lraspp_mobilenet_v3_large", "fcn_resnet50"),
]
SMALL = {
    "vocab_size": 100,
    "hidden_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "intermediate_size": 128,
}
TOKENS = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
SEQ2SEQ = TOKENS | {
    "vocab_size": 100,
    "d_model": 64,
    "decoder_start_token_id": 1,
    **dict.fromkeys(["encoder_layers", "decoder_layers"], 2),
    **dict.fromkeys(["encoder_attention_heads", "decoder_attention_heads"], 4),
    **dict.fromkeys(["encoder_ffn_dim", "decoder_ffn_dim"], 128),
}
T5 = {"vocab_size": 100, "d_model": 64, "d_kv": 16, "d_ff": 128, "num_layers": 2, "num_heads": 4}
TRANSFORMERS = {
    "bert": ("BertForSequenceClassification", SMALL),
    "distilbert": (
        "DistilBertForSequenceClassification",
        {"vocab_size": 100, "dim": 64, "n_layers": 2, "n_heads": 4, "hidden_dim": 128},
    ),
    "gpt2": (
        "GPT2LMHeadModel",
        TOKENS | {"vocab_size": 100, "n_embd": 64, "n_layer": 2, "n_head": 4},
    ),
    "t5": ("T5ForConditionalGeneration", T5 | {"decoder_start_token_id": 0}),
    "vit": ("ViTForImageClassification", SMALL | {"image_size": 32, "patch_size": 8}),
    "llama": ("LlamaForCausalLM", SMALL | {"num_key_value_heads": 2}),
    "whisper": (
        "WhisperForConditionalGeneration",
        SEQ2SEQ | {"num_mel_bins": 8, "max_source_positions": 16, "begin_suppress_tokens": None},
    ),
}
NAMES = [*TORCHVISION, *TRANSFORMERS, "unet", "lstm"]


class UNet(nn.Module):
    def __init__(self, widths=(16, 32, 64)):
        super().__init__()

        def block(inputs, outputs):
            return nn.Sequential(
                *(nn.Conv2d(inputs, outputs, 3, padding=1), nn.BatchNorm2d(outputs), nn.ReLU()),
                *(nn.Conv2d(outputs, outputs, 3, padding=1), nn.BatchNorm2d(outputs), nn.ReLU()),
            )

        self.down = nn.ModuleList(map(block, (3, *widths), widths))
        self.up = nn.ModuleList(nn.ConvTranspose2d(2 * n, n, 2, 2) for n in widths[-2::-1])
        self.mix = nn.ModuleList(block(2 * n, n) for n in widths[-2::-1])
        self.head = nn.Conv2d(widths[0], 2, 1)

    def forward(self, x):
        skips = []
        for down in self.down:
            x = down(F.max_pool2d(x, 2) if skips else x)
            skips.append(x)
        for up, mix, skip in zip(self.up, self.mix, skips[-2::-1], strict=True):
            x = mix(torch.cat([skip, up(x)], 1))
        return self.head(x)


class Tagger(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(100, 32)
        self.lstm = nn.LSTM(32, 64, num_layers=2, batch_first=True)
        self.head = nn.Linear(64, 10)

    def forward(self, tokens):
        return self.head(self.lstm(self.embed(tokens))[0])


def from_transformers(name, settings):
    import transformers

    kind = getattr(transformers, name)
    return kind(kind.config_class(**settings))


def build(name):
    if name in TRANSFORMERS:
        return from_transformers(*TRANSFORMERS[name])
    if name in ("unet", "lstm"):
        return UNet() if name == "unet" else Tagger()
    import torchvision

    arguments = {"googlenet": {"init_weights": False}, "vit_b_16": {"image_size": 64}}.get(name, {})
    if name.startswith(("lraspp", "fcn")):
        arguments = {"weights_backbone": None}
    return torchvision.models.get_model(name, **arguments)


def inputs_for(model, batch=2, length=7, size=64):
    """A random input, as a `dummy_input`."""
    tokens = torch.randint(3, 100, (batch, length))
    if isinstance(model, Tagger):
        return tokens
    if not hasattr(model, "main_input_name"):  # noise alone averages out in a deep network
        return torch.randn(batch, 3, size, size) + 2 * torch.randn(batch, 3, 1, 1)
    config, mask = model.config, torch.ones_like(tokens)
    mask[0, -2:] = 0
    inputs = {
        "input_ids": {"input_ids": tokens, "attention_mask": mask},
        "pixel_values": {"pixel_values": torch.randn(batch, 3, 32, 32)},
        "input_features": {"input_features": torch.randn(batch, 8, 32)},
        "input_values": {"input_values": torch.randn(batch, 400 * length)},
    }[model.main_input_name]
    return inputs | ({"decoder_input_ids": tokens[:, :-1]} if config.is_encoder_decoder else {})


def run(model, inputs):
    """The model's first output."""
    outputs = model(**inputs) if isinstance(inputs, dict) else model(inputs)
    return next(iter(output_tensors(outputs).values()))


@torch.no_grad()
def enliven(model, inputs):
    """Random shifts and layer scales, and running statistics that fit the inputs.

    Fresh models have zero shifts and tiny scales, which hide most faults of shrinking. So do
    random statistics, after which a deep network's output no longer depends on its input.
    """
    for name, parameter in model.named_parameters():
        if parameter.squeeze().ndim == 1 and "bias" in name:
            parameter.normal_(0, 0.2)
        elif parameter.squeeze().ndim == 1:
            parameter.uniform_(0.5, 1)
        elif not parameter.any():
            parameter.normal_(0, 0.05)
    model.eval()
    for norm in model.modules():
        if isinstance(norm, nn.BatchNorm1d | nn.BatchNorm2d | nn.BatchNorm3d):
            norm.reset_running_stats()
            norm.momentum = None
            norm.train()
    run(model, inputs)
    return model.eval()


def parameters(model):
    return sum(parameter.numel() for parameter in model.parameters())


def relative_error(actual, expected):
    return ((actual - expected).abs().max() / expected.abs().max()).item()
