# Reach the 2:4 pattern gradually. The first convolution has one input, so it can't.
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
      pruner: agp
      regrow: true
      config_list:
        - {op_types: [default], pattern: 2:4, end_step: 100, frequency: 10}
        - {op_names: [conv1], exclude: true}
      train:
        epochs: 4
        optimizer: {name: AdamW, lr: 5e-3}
        scheduler: OneCycleLR
