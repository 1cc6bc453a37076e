# LeNet-300-100 on MNIST with 12 times fewer weights, by gradual magnitude pruning.
version: 1
seed: 0
model: {name: lenet300}
data: {name: mnist, root: ../data/mnist, batch_size: 128, shift: 1, validation: 0}
stages:
  - train:
      epochs: 2
      optimizer: {name: AdamW, lr: 2e-3}
  - prune:
      pruner: agp
      global_sort: true
      config_list:
        - {op_types: [default], final_sparsity: 0.919, end_step: 7000, frequency: 100}
      train:
        epochs: 24
        optimizer: {name: AdamW, lr: 5e-3, weight_decay: 0.05}
        scheduler: {name: CosineAnnealingLR, interval: step}
