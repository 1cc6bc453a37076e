"""Gradual pruning under Lightning. For two processes, pass strategy="ddp", devices=2."""

import lightning
import torch
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from nni_compress import AGPPruner
from nni_compress.integrations.lightning import PruningCallback


class Digits(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(64, 128), nn.ReLU(), nn.Linear(128, 10))

    def training_step(self, batch):
        return nn.functional.cross_entropy(self.net(batch[0]), batch[1])

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), lr=1e-2)


images, labels = map(torch.tensor, load_digits(return_X_y=True))
loader = DataLoader(TensorDataset(images.float() / 16, labels), batch_size=64, shuffle=True)

config_list = [{"op_types": ["Linear"], "final_sparsity": 0.8, "end_epoch": 4}]
pruning = PruningCallback(AGPPruner, config_list, global_sort=True)
lightning.Trainer(max_epochs=6, callbacks=[pruning]).fit(Digits(), loader)
print(pruning.pruner.report())
