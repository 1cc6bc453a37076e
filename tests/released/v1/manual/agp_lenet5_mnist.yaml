# LeNet-5 on MNIST with 12 times fewer weights, by gradual magnitude pruning.
version: 1
seed: 0
model: {name: lenet5}
data: {name: mnist, root: ../data/mnist, batch_size: 128, shift: 1, validation: 0}
stages:
  - train:
      epochs: 1
      optimizer: {name: AdamW, lr: 2e-3}
  - prune:
      pruner: agp
      global_sort: true
      config_list:
        - {op_types: [default], final_sparsity: 0.918, end_step: 2000, frequency: 50}
      train:
        epochs: 7
        optimizer: {name: AdamW, lr: 3e-3, weight_decay: 0.05}
        scheduler: {name: CosineAnnealingLR, interval: step}
