# Find a lottery ticket: train, cut, rewind to the initial weights, and train again.
version: 1
seed: 0
model: {name: lenet300}
data: {name: digits, batch_size: 32}
stages:
  - prune:
      pruner: lottery
      config_list:
        - {op_types: [default], sparsity: 0.9, prune_iterations: 4}
      train: {epochs: 15, optimizer: {name: Adam, lr: 3e-3}}
