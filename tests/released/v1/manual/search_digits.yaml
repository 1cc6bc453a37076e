# Search the criterion, the sparsity and the rate of fine-tuning, for accuracy against MACs.
version: 1
model: {name: convnet, args: {width: 16}}
data: {name: digits, batch_size: 32, validation: 20%}
stages:
  - train: {epochs: 5, optimizer: {name: AdamW, lr: 1e-2}, scheduler: OneCycleLR}
  - prune:
      config_list:
        - {op_types: [Conv2d]}
  - shrink: {}
  - train: {epochs: 2, distill: true}
search:
  trials: 16
  cost: macs
  space:
    stages.1.prune.pruning_algorithm: [l1, fpgm, taylorfo, refit_filter]
    stages.1.prune.config_list.0.sparsity: {low: 0.3, high: 0.9, step: 0.05}
    stages.3.train.optimizer.lr: {low: 1e-3, high: 2e-2, log: true}
