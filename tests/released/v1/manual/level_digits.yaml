# Cut the smallest 90% of all weights at once, then fine-tune.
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
      pruner: level
      global_sort: true
      config_list:
        - {op_types: [default], sparsity: 0.9}
      train:
        epochs: 4
        optimizer: {name: AdamW, lr: 5e-3}
        scheduler: OneCycleLR
