"""What masks cost to compute and to keep, beside torch's two pruning tools.

python benchmarks/masking.py [masks] [overhead] [scaling] [fpgm]
"""

import copy
import sys

import torch
from measure import describe_machine, in_new_process, interleaved, time_and_memory, verdict
from torch import nn
from torch.ao.pruning import WeightNormSparsifier
from torch.nn.utils import prune

from nni_compress import FPGMPruner, LevelPruner
from nni_compress.support.tables import format_table

SPARSITY = 0.8
OURS, PRUNE, AO = "nni_compress", "torch.nn.utils.prune", "torch.ao.pruning"


def linears(model):
    return {name: m for name, m in model.named_modules() if isinstance(m, nn.Linear)}


def ours(model, job):
    entry = {
        "2:4": {"pattern": "2:4"},
        "1x4 blocks": {"sparsity": SPARSITY, "block_shape": [1, 4]},
    }.get(job, {"sparsity": SPARSITY})
    LevelPruner(model, [{"op_types": ["Linear"], **entry}], global_sort=job == "global").compress()


def torch_prune(model, job):
    weights = [(module, "weight") for module in linears(model).values()]
    if job == "global":
        prune.global_unstructured(weights, prune.L1Unstructured, amount=SPARSITY)
    else:
        for module, name in weights:
            prune.l1_unstructured(module, name, SPARSITY)


def torch_ao(model, job):
    arguments = {"2:4": (1.0, (1, 4), 2), "1x4 blocks": (SPARSITY, (1, 4), 4)}
    sparsifier = WeightNormSparsifier(*arguments.get(job, (SPARSITY, (1, 1), 1)))
    sparsifier.prepare(model, [{"tensor_fqn": f"{name}.weight"} for name in linears(model)])
    sparsifier.step()


TOOLS = {OURS: ours, PRUNE: torch_prune, AO: torch_ao}
# The peers that can do each job, and how many times as fast we aim to be.
JOBS = {
    "per layer": ([PRUNE, AO], 10),
    "global": ([PRUNE], 25),
    "2:4": ([AO], 3),
    "1x4 blocks": ([AO], 3),
}


def cost(tool, job, depth):
    """Seconds, and the extra peak memory in units of the weights' size."""
    torch.set_num_threads(1)
    torch.manual_seed(0)
    TOOLS[tool](nn.Sequential(nn.Linear(256, 256)), job)  # loads the code that it needs
    model = nn.Sequential(*[nn.Linear(2048, 2048) for _ in range(depth)])
    _, seconds, memory = time_and_memory(lambda: TOOLS[tool](model, job))
    return seconds, memory / (depth * 2048 * 2048 * 4)


def best_cost(tool, job, depth=12, runs=2):
    seconds, memory = zip(
        *(in_new_process(cost, tool, job, depth) for _ in range(runs)), strict=True
    )
    return min(seconds), max(memory)


def masks():
    print("12 x Linear(2048, 2048): seconds, and extra peak memory over the weights' size")
    rows = []
    for job, (peers, target) in JOBS.items():
        costs = {tool: best_cost(tool, job) for tool in [OURS, *peers]}
        gain = min(costs[peer][0] for peer in peers) / costs[OURS][0]
        cells = ["{:.2f} s, {:.2f}x".format(*costs[t]) if t in costs else "" for t in TOOLS]
        is_met = gain >= target and costs[OURS][1] <= 0.6
        rows.append([job, *cells, f"{gain:.1f}x", f"{target}x, 0.6x: {verdict(is_met)}"])
    print(format_table(["", *TOOLS, "faster", "target"], rows, "<>>>><"))


def scaling():
    print("n x Linear(2048, 2048): seconds per 100 M weights, and extra peak memory")
    rows = []
    for depth in (12, 48, 120):
        weights = depth * 2048 * 2048
        costs = [best_cost(OURS, job, depth) for job in ("per layer", "global")]
        cells = [f"{seconds * 1e8 / weights:.2f} s, {memory:.2f}x" for seconds, memory in costs]
        rows.append([f"{weights / 1e6:.0f} M", *cells])
    print(format_table(["weights", "per layer", "global"], rows, ">>>"))


def overhead():
    print("6 x (Linear(1024, 1024), ReLU) with masks attached: time over dense")
    torch.manual_seed(0)
    dense = nn.Sequential(*[m for _ in range(6) for m in (nn.Linear(1024, 1024), nn.ReLU())])
    models = {"dense": dense} | {tool: copy.deepcopy(dense) for tool in TOOLS}
    for tool, attach in TOOLS.items():
        attach(models[tool], "per layer")

    def trainer(model):
        optimizer = torch.optim.AdamW(model.parameters(), lr=1e-5)

        def step():
            optimizer.zero_grad()
            nn.functional.mse_loss(model(torch.randn(128, 1024)), torch.rand(128, 1024)).backward()
            optimizer.step()

        return step

    training = interleaved({name: trainer(model) for name, model in models.items()}, 30, calls=3)
    sample = torch.randn(1, 1024)
    with torch.no_grad():
        calls = {name: lambda model=model: model(sample) for name, model in models.items()}
        inference = interleaved(calls, 30, calls=30)
    rows = [
        [title]
        + [f"{times[tool] / times['dense']:.2f}x" for tool in TOOLS]
        + [f"{target}x: {verdict(times[OURS] / times['dense'] <= target)}"]
        for title, times, target in [
            ("AdamW step, batch 128", training, 1.2),
            ("inference, batch 1", inference, 1.05),
        ]
    ]
    print(format_table(["", *TOOLS, "target"], rows, "<>>><"))


def fpgm():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Conv2d(512, 2048, 3))
    filters = model[0].weight.detach().flatten(1).clone()
    pruner = FPGMPruner(model, [{"op_names": ["0"], "sparsity": 0.5}])
    sums, loop, _ = time_and_memory(
        lambda: torch.stack([(filters - one).norm(dim=1).sum() for one in filters])
    )
    _, seconds, _ = time_and_memory(pruner.compress)
    agreed = (pruner.masks["0.bias"] == (sums > sums.median())).float().mean()
    print(
        f"FPGM on 2048x512x3x3: {seconds:.2f} s, a loop over filters {loop:.1f} s, "
        f"{loop / seconds:.0f}x faster (20x: {verdict(loop / seconds >= 20)}); "
        f"{agreed:.1%} of the decisions agree"
    )


if __name__ == "__main__":
    torch.set_num_threads(1)
    parts = {part.__name__: part for part in (masks, overhead, scaling, fpgm)}
    print(describe_machine())
    for name in sys.argv[1:] or parts:
        print()
        parts[name]()
