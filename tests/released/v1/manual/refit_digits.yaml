# Halve a trained network's filters without training: refit it to unlabelled batches, then distil.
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
      pruning_algorithm: refit_filter
      calibration: 16
      config_list:
        - {op_types: [default], sparsity: 0.5}
  - shrink: {}
  - recover: {calibration: 16, steps: 50}
