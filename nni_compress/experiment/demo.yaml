# Train a small network on scikit-learn's digits, cut half of its filters while training on,
# remove them, and round what is left to 8-bit integers.
# Check it with `nni-compress check FILE`, and run it with `nni-compress run FILE`.
version: 1
seed: 0

# For your own: {factory: my_module:build}, with my_module.py beside this file.
model: {name: convnet}
data: {name: digits, batch_size: 32}

stages:
  - train:
      epochs: 8
      optimizer: {name: AdamW, lr: 1e-2}
      scheduler: OneCycleLR
  - prune:
      pruner: agp
      pruning_algorithm: l1
      config_list:
        - {op_types: [Conv2d], final_sparsity: 0.5, end_epoch: 4}
      train:
        epochs: 8
        optimizer: {name: AdamW, lr: 1e-2}
        scheduler: OneCycleLR
  - shrink: {}
  - quantize: {}
