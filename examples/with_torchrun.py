"""Taylor pruning on several processes, with DDP or FSDP2.

torchrun --nproc-per-node 2 examples/with_torchrun.py [fsdp]
"""

import sys

import torch
import torch.distributed as dist
from sklearn.datasets import load_digits
from torch import nn
from torch.distributed.fsdp import fully_shard

from nni_compress import AGPPruner

dist.init_process_group("gloo")
images, labels = map(torch.tensor, load_digits(return_X_y=True))
own = torch.arange(1792)[dist.get_rank() :: dist.get_world_size()]

torch.manual_seed(0)
model = nn.Sequential(nn.Linear(64, 128), nn.ReLU(), nn.Linear(128, 10))
model = fully_shard(model) if "fsdp" in sys.argv else nn.parallel.DistributedDataParallel(model)
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)

config_list = [{"op_names": ["0"], "final_sparsity": 0.75, "end_epoch": 4}]
pruner = AGPPruner(model, config_list, optimizer, "taylorfo", statistics_batch_num=4)
pruner.compress()
for epoch in range(6):
    pruner.update_epoch(epoch)
    for rows in own.chunk(28):
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(images[rows].float() / 16), labels[rows]).backward()
        optimizer.step()

report = pruner.report()
pruner.export_model("digits.pt")
if dist.get_rank() == 0:
    print(report)
dist.destroy_process_group()
