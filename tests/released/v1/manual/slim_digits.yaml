# Train with a penalty on BatchNorm's scales, cut the smallest 60%, then fine-tune.
version: 1
seed: 0
model: {name: convnet}
data: {name: digits, batch_size: 32}
stages:
  - train:
      epochs: 8
      optimizer: {name: AdamW, lr: 1e-2}
      scheduler: OneCycleLR
  - prune:
      pruner: slim
      penalty: 1e-3
      pretrain: {epochs: 6, optimizer: {name: AdamW, lr: 1e-2}}
      config_list:
        - {op_types: [BatchNorm2d], sparsity: 0.6}
      train:
        epochs: 4
        optimizer: {name: AdamW, lr: 5e-3}
        scheduler: OneCycleLR
  - shrink: {}
