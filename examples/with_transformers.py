"""Gradual pruning under the transformers Trainer: a small BERT learns to spot one token."""

import torch
from transformers import BertConfig, BertForSequenceClassification, Trainer, TrainingArguments

from nni_compress import AGPPruner
from nni_compress.integrations.transformers import PruningCallback

sizes = {"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 2}
model = BertForSequenceClassification(BertConfig(vocab_size=20, num_hidden_layers=1, **sizes))
data = [{"input_ids": row, "labels": int(7 in row)} for row in torch.randint(1, 20, (800, 12))]

encoder = {"op_types": ["Linear"], "op_partial_names": ["encoder"]}
config_list = [encoder | {"final_sparsity": 0.8, "end_step": 150, "frequency": 10}]
pruning = PruningCallback(AGPPruner, config_list)
arguments = TrainingArguments("runs/bert", num_train_epochs=2, learning_rate=3e-3, logging_steps=50)
Trainer(model, arguments, train_dataset=data, callbacks=[pruning]).train()
print(pruning.pruner.report())
