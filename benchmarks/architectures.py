"""Cut half of the channels and heads out of many architectures, and check each result.

python benchmarks/architectures.py known|unseen|quantized [NAME ...]

For each model, with random weights: the shrunk output against the masked one on other inputs, a
training step, the same cut with all parameters frozen, and a reload in a new process. With
`quantized`, all of them are quantised instead, run on other sizes, and reloaded.
"""

import copy
import sys
import tempfile
import warnings
from pathlib import Path

import timm
import torch
import torch_pruning
from measure import in_new_process
from torch import nn

import nni_compress as nc

sys.path.insert(0, str(Path(__file__).parents[1]))
from tests import zoo

torch.set_num_threads(1)
CONFIG = [{"op_types": ["default", "LSTM"], "sparsity": 0.5}]
TIMM = {
    "res2net50_26w_4s": 64,
    "resnest14d": 64,
    "dla34": 64,
    "ghostnet_100": 64,
    "hrnet_w18_small": 64,
    "cspdarknet53": 64,
    "mixnet_s": 64,
    "repvgg_a0": 64,
    "mobilevit_xxs": 64,
    "deit_tiny_patch16_224": 224,
    "mixer_s32_224": 224,
    "levit_128s": 224,
}
GROUPED = zoo.SMALL | zoo.TOKENS | {"num_key_value_heads": 2}
TRANSFORMERS = {
    "qwen3": ("Qwen3ForCausalLM", GROUPED | {"head_dim": 16}),
    "gemma2": ("Gemma2ForCausalLM", GROUPED | {"head_dim": 16}),
    "phi3": ("Phi3ForCausalLM", GROUPED),
    "gpt_neox": ("GPTNeoXForCausalLM", zoo.SMALL),
    "bart": ("BartForConditionalGeneration", zoo.SEQ2SEQ),
    "deberta_v2": ("DebertaV2ForMaskedLM", zoo.SMALL | {"relative_attention": True}),
    "albert": ("AlbertForMaskedLM", zoo.SMALL | {"embedding_size": 32}),
    "wav2vec2": ("Wav2Vec2ForCTC", zoo.SMALL | {"conv_dim": [32] * 7, "mask_time_prob": 0.0}),
}


def build(name):
    if name in TIMM:
        return timm.create_model(name)
    return zoo.from_transformers(*TRANSFORMERS[name]) if name in TRANSFORMERS else zoo.build(name)


def halve(model, inputs):
    computed = [n for n, m in model.named_modules() if nn.utils.parametrize.is_parametrized(m)]
    config = CONFIG + [{"op_names": [name], "exclude": True} for name in computed]
    nc.L1FilterPruner(model, config, dummy_input=inputs).compress()
    return nc.shrink(model, inputs)


def reloaded_outputs(folder, names):
    outputs = {}
    for name in names:
        model = nc.load(build(name), Path(folder, name)).eval()
        with torch.no_grad():
            outputs[name] = zoo.run(model, torch.load(Path(folder, f"{name}.pt"))).numpy()
    return outputs


def with_torch_pruning(model, inputs):
    """The share of the parameters that it leaves, given no hint but the output layers."""
    model, classes = copy.deepcopy(model), zoo.run(model, inputs).shape[1]
    layers = [m for m in model.modules() if isinstance(m, nn.Linear | nn.Conv2d)]
    try:
        before = zoo.parameters(model)
        torch_pruning.pruner.BasePruner(
            model,
            inputs,
            torch_pruning.importance.GroupMagnitudeImportance(p=1),
            pruning_ratio=0.5,
            ignored_layers=[layer for layer in layers if len(layer.weight) == classes],
        ).step()
        zoo.run(model, inputs)
    except Exception:
        return "fails"
    return f"{zoo.parameters(model) / before:.2f}"


def share_left(report, unit):
    groups = [group for group in report if group.unit == unit]
    return f"{sum(g.after for g in groups) / sum(g.before for g in groups):.2f}" if groups else ""


def check_reloading(folder, expected):
    reloaded = in_new_process(reloaded_outputs, folder, list(expected))
    same = [
        name for name, y in expected.items() if torch.equal(torch.from_numpy(reloaded[name]), y)
    ]
    print(f"{len(same)} of {len(expected)} reload in a new process with the same output")


@torch.no_grad()
def quantize_all(names):
    expected = {}
    print("| model | smaller | layers with integer activations | error |")
    with tempfile.TemporaryDirectory() as folder:
        for name in names:
            torch.manual_seed(0)
            model, size = build(name), TIMM.get(name, 64)
            batches = [zoo.inputs_for(model, batch=8, size=size) for _ in range(2)]
            zoo.enliven(model, batches[0])
            example = zoo.inputs_for(model, size=size)
            result = nc.quantize(model, example, batches, algorithm="nearest")
            others = zoo.inputs_for(model, 3, 9, size if size > 64 or name == "vit_b_16" else 96)
            expected[name], dense = zoo.run(result.model, others), zoo.run(model, others)
            nc.save(result.model, Path(folder, name))
            torch.save(others, Path(folder, f"{name}.pt"))
            report, error = result.report, (expected[name] - dense).norm() / dense.norm()
            integer = f"{sum(row.activations is not None for row in report)} of {len(report)}"
            smaller = report.bytes_before / report.bytes_after
            print(f"| {name} | {smaller:.2f} | {integer} | {error:.3f} |", flush=True)
        check_reloading(folder, expected)


def main(suite, *chosen):
    if suite == "quantized":
        return quantize_all(chosen or [*zoo.NAMES, *TIMM, *TRANSFORMERS])
    names = chosen or (zoo.NAMES if suite == "known" else [*TIMM, *TRANSFORMERS])
    expected = {}
    print("| model | parameters left | Torch-Pruning | heads left | error | groups that broke |")
    with tempfile.TemporaryDirectory() as folder:
        for name in names:
            torch.manual_seed(0)
            model, size = build(name), TIMM.get(name, 64)
            zoo.enliven(model, zoo.inputs_for(model, batch=8, size=size))
            inputs = zoo.inputs_for(model, size=size)
            # Without hints it can't do attention, and on Swin it runs out of memory.
            is_cnn = name in [*zoo.TORCHVISION, "unet"] and name not in ("vit_b_16", "swin_t")
            peer = with_torch_pruning(model, inputs) if is_cnn else ""
            frozen = halve(copy.deepcopy(model).requires_grad_(False), inputs).model
            result, others = halve(model, inputs), zoo.inputs_for(model, 3, 9, size)
            small = result.model
            assert zoo.parameters(frozen) == zoo.parameters(small)

            with torch.no_grad():
                expected[name], masked = zoo.run(small, others), zoo.run(model, others)
                error = max(zoo.relative_error(zoo.run(m, others), masked) for m in (small, frozen))
            assert zoo.relative_error(masked[0], masked[1]) > 10 * error, "the output is constant"
            nc.save(small, Path(folder, name))
            torch.save(others, Path(folder, f"{name}.pt"))
            zoo.run(small.train(), others).square().mean().backward()
            torch.optim.SGD(small.parameters()).step()

            left = zoo.parameters(small) / zoo.parameters(model)
            broke = sum(" would " in group.note for group in result.report)
            heads = share_left(result.report, "heads")
            print(f"| {name} | {left:.2f} | {peer} | {heads} | {error:.0e} | {broke} |", flush=True)
            if chosen:
                print(result.report)

        return check_reloading(folder, expected)


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    main(*sys.argv[1:])
