"""Gradual pruning in a plain training loop. The three lines that matter are marked."""

import torch
from sklearn.datasets import load_digits
from torch import nn

from nni_compress import AGPPruner

torch.manual_seed(0)
pixels, labels = map(torch.tensor, load_digits(return_X_y=True))
pixels = pixels.float() / 16
train, test = torch.randperm(len(pixels)).split(1400)

model = nn.Sequential(nn.Linear(64, 256), nn.ReLU(), nn.Linear(256, 10))
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)

config_list = [{"op_types": ["Linear"], "final_sparsity": 0.9, "start_epoch": 2, "end_epoch": 12}]
pruner = AGPPruner(model, config_list, optimizer)
pruner.compress()  # 1: start

for epoch in range(20):
    pruner.update_epoch(epoch)  # 2: tell it the time
    for batch in train[torch.randperm(len(train))].split(64):
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(pixels[batch]), labels[batch]).backward()
        optimizer.step()

pruner.finalize()  # 3: keep the zeros, drop the hooks
print(pruner.report())
print(f"test accuracy: {(model(pixels[test]).argmax(1) == labels[test]).float().mean():.1%}")
