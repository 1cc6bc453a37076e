# Cut half of the filters at once, and fine-tune for one epoch. Compare criteria with
#   nni-compress run configs/filter_criteria_fashion.yaml stages.1.prune.pruning_algorithm=fpgm
version: 1
seed: 0
model: {name: convnet}
data: {name: fashion_mnist, root: ../data/fashion_mnist, validation: 0}
stages:
  - train:
      epochs: 3
      optimizer: {name: AdamW, lr: 1e-2}
      scheduler: OneCycleLR
  - prune:
      pruner: oneshot
      pruning_algorithm: l1
      calibration: 20
      config_list:
        - {op_types: [default], sparsity: 0.5}
      train:
        epochs: 1
        optimizer: {name: AdamW, lr: 3e-3}
        scheduler: OneCycleLR
