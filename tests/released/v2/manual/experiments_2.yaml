model: {name: lenet300}
data: {name: digits}
stages:
  - train: {epochs: 5}
  - prune: {config_list: [{op_types: [default]}]}
  - shrink: {}
search:
  trials: 30
  cost: macs
  space:
    stages.1.prune.pruning_algorithm: [l1, refit_filter]
    stages.1.prune.config_list.0.sparsity: {low: 0.3, high: 0.9, step: 0.05}
    stages.0.train.optimizer.lr: {low: 1e-4, high: 1e-2, log: true}
