# Cut the filters that matter least to the loss over the first 20 steps of fine-tuning.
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
      pruner: taylorfo
      statistics_batch_num: 20
      global_sort: true
      config_list:
        - {op_types: [Conv2d], sparsity: 0.5}
      train:
        epochs: 4
        optimizer: {name: AdamW, lr: 5e-3}
        scheduler: OneCycleLR
  - shrink: {}
