"""One small BERT on the same batches under each trainer.

As a script, it resumes every run that has a checkpoint in a folder.
"""

import sys
from pathlib import Path

import lightning
import torch
import transformers
from lightning.pytorch.callbacks import ModelCheckpoint
from torch.utils.data import DataLoader

import nni_compress as nc
from nni_compress.integrations import lightning as for_lightning
from nni_compress.integrations import transformers as for_transformers

LAYERS = {"op_partial_names": ["intermediate"], "op_types": ["Linear"]}
LAYER = "bert.encoder.layer.0.intermediate.dense"
RECIPES = {
    "steps": (
        nc.AGPPruner,
        [LAYERS | {"final_sparsity": 0.8, "end_step": 10, "frequency": 3}],
        {"regrow": True},
    ),
    "statistics": (  # their collection runs across the ends of epochs
        nc.AGPPruner,
        [LAYERS | {"final_sparsity": 0.5, "end_epoch": 3}],
        {"pruning_algorithm": "apoz", "statistics_batch_num": 4},
    ),
    "lottery": (nc.LotteryTicketPruner, [LAYERS | {"sparsity": 0.6, "prune_iterations": 2}], {}),
}
EPOCHS, STEPS = 4, 3


def bert():
    torch.manual_seed(0)
    sizes = {"vocab_size": 30, "hidden_size": 8, "intermediate_size": 20, "num_hidden_layers": 1}
    no_dropout = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
    config = transformers.BertConfig(num_attention_heads=2, **sizes, **no_dropout)
    return transformers.BertForSequenceClassification(config)


def samples():
    tokens = torch.randint(1, 30, (4 * STEPS, 6), generator=torch.Generator().manual_seed(0))
    return [{"input_ids": row, "labels": row[0] % 2} for row in tokens]


def optimizer_for(model):
    return torch.optim.AdamW(model.parameters(), lr=0.01)


def callback_for(module, recipe):
    kind, config_list, arguments = RECIPES[recipe] if isinstance(recipe, str) else recipe
    return module.PruningCallback(kind, config_list, **arguments)


class Classifier(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.net, self.validated = bert().train(), []

    def training_step(self, batch):
        return self.net(**batch).loss

    def validation_step(self, batch):
        self.validated.append(int((self.net.get_submodule(LAYER).weight == 0).sum()))

    def configure_optimizers(self):
        return optimizer_for(self)


def with_lightning(recipe, folder, *, saves=True, resume=None, model=None, **settings):
    model, callback = model or Classifier(), callback_for(for_lightning, recipe)
    savers = [
        ModelCheckpoint(folder, "{epoch}", save_top_k=-1),
        ModelCheckpoint(folder, "{step}", save_top_k=-1, every_n_train_steps=STEPS),
    ]
    defaults = {"max_epochs": EPOCHS, "logger": False, "num_sanity_val_steps": 0}
    trainer = lightning.Trainer(
        callbacks=[callback, *savers] if saves else [callback],
        default_root_dir=folder,
        enable_checkpointing=saves,
        enable_progress_bar=False,
        enable_model_summary=False,
        **{"accelerator": "cpu"} | defaults | settings,
    )
    loaders = DataLoader(samples(), 4), DataLoader(samples()[:4], 4)
    trainer.fit(model, *loaders, ckpt_path=resume, weights_only=True)
    return model, callback


class InOrder(transformers.Trainer):
    def _get_train_sampler(self, *args):
        return torch.utils.data.SequentialSampler(self.train_dataset)


def with_transformers(
    recipe, folder, *, saves=True, resume=None, model=None, batch_size=4, **settings
):
    model, callback = model or bert(), callback_for(for_transformers, recipe)
    defaults = {"save_strategy": "steps" if saves else "no", "save_steps": 1, "report_to": "none"}
    arguments = transformers.TrainingArguments(
        str(folder),
        num_train_epochs=EPOCHS,
        per_device_train_batch_size=batch_size,
        lr_scheduler_type="constant",
        max_grad_norm=0,
        disable_tqdm=True,
        **{"use_cpu": True} | defaults | settings,
    )
    data = {"train_dataset": samples(), "eval_dataset": samples()}
    optimizers = optimizer_for(model), None
    trainer = InOrder(model, arguments, callbacks=[callback], optimizers=optimizers, **data)
    trainer.train(resume and str(resume))
    return model, callback


RUNS = {"lightning": with_lightning, "transformers": with_transformers}


def outcome(model, callback):
    return model.state_dict(), callback.pruner.masks


if __name__ == "__main__":
    name, folder = sys.argv[1], Path(sys.argv[2])
    for stop in sorted(folder.glob("*/*")):
        run = RUNS[name](stop.parent.name, folder / "unused", saves=False, resume=stop)
        torch.save(outcome(*run), f"{stop}.outcome")
