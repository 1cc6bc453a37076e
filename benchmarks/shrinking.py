"""How long pruning and shrinking take beside Torch-Pruning, and what they buy.

python benchmarks/shrinking.py
"""

import copy
import tempfile
import time
from pathlib import Path

import torch
import torch_pruning
import torchvision
import transformers
from measure import describe_machine, interleaved, verdict

import nni_compress as nc

torch.set_num_threads(1)
HALF = [{"op_types": ["default"], "sparsity": 0.5}]


def ours(model, inputs):
    nc.L1FilterPruner(model, HALF, dummy_input=inputs).compress()
    return nc.shrink(model, inputs).model


def peer(model, inputs):
    """With the hints that it needs: the output layer and, for BERT, the heads."""
    hints = {"ignored_layers": [model.fc] if hasattr(model, "fc") else [model.classifier]}
    if hasattr(model, "bert"):
        blocks = [layer.attention.self for layer in model.bert.encoder.layer]
        heads = {p: a.num_attention_heads for a in blocks for p in (a.query, a.key, a.value)}
        hints["ignored_layers"] += [layer.output.dense for layer in model.bert.encoder.layer]
        hints |= {"num_heads": heads, "prune_num_heads": True, "prune_head_dims": False}
        hints |= {"head_pruning_ratio": 0.5, "output_transform": lambda outputs: outputs.logits}
    importance = torch_pruning.importance.GroupMagnitudeImportance(p=1)
    torch_pruning.pruner.BasePruner(model, inputs, importance, pruning_ratio=0.5, **hints).step()
    return model


def best_of_three(tool, dense, inputs):
    times = []
    for _ in range(3):
        model, start = copy.deepcopy(dense), time.perf_counter()
        small = tool(model, inputs)
        times.append(time.perf_counter() - start)
    return small, min(times)


def size(model):
    return sum(parameter.numel() for parameter in model.parameters())


@torch.no_grad()
def speedup(dense, small, inputs):
    times = interleaved({"dense": lambda: dense(inputs), "small": lambda: small(inputs)}, 15)
    return times["dense"] / times["small"]


def main():
    print(describe_machine())
    torch.manual_seed(0)
    resnet = torchvision.models.resnet50().eval()
    bert = transformers.BertForSequenceClassification(transformers.BertConfig()).eval()
    for name, dense, inputs, limit in [
        ("ResNet-50, 1x3x224x224", resnet, torch.randn(1, 3, 224, 224), 2),
        ("BERT-base, 1x128", bert, torch.randint(1000, (1, 128)), 5),
    ]:
        small, seconds = best_of_three(ours, dense, inputs)
        other, peer_seconds = best_of_three(peer, dense, inputs)
        print(
            f"{name}: {seconds:.2f} s ({limit} s: {verdict(seconds <= limit)}) to "
            f"{size(small) / size(dense):.2f} of the parameters, which run "
            f"{speedup(dense, small, inputs):.2f}x as fast; Torch-Pruning, which checks nothing, "
            f"{peer_seconds:.2f} s to {size(other) / size(dense):.2f}"
        )

    for sparsity, target in [(0.5, None), (0.9, 7.5), (0.99, 60)]:
        model = torch.nn.Sequential(*[torch.nn.Linear(2048, 2048) for _ in range(4)])
        nc.LevelPruner(model, [{"op_types": ["default"], "sparsity": sparsity}]).compress()
        with tempfile.TemporaryDirectory() as folder:
            nc.save(model, path := Path(folder, "model.safetensors"))
            gain = 4 * size(model) / path.stat().st_size
        goal = f" ({target}x: {verdict(gain >= target)})" if target else ""
        print(f"4 x Linear(2048, 2048) at {sparsity:.0%}: a file {gain:.1f}x smaller{goal}")


if __name__ == "__main__":
    main()
