# nni-compress run examples/own_masker.yaml
version: 1
imports: [own_masker] # registers "variance"
model: {name: convnet}
data: {name: digits, batch_size: 32}
stages:
  - train: {epochs: 4, optimizer: {name: AdamW, lr: 1e-2}, scheduler: OneCycleLR}
  - prune:
      pruner: agp
      pruning_algorithm: variance
      statistics_batch_num: 5
      config_list:
        - {op_types: [Conv2d], final_sparsity: 0.5, end_epoch: 3}
      train: {epochs: 5, optimizer: {name: AdamW, lr: 1e-2}, scheduler: OneCycleLR}
