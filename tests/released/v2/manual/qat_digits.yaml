# Train, and then train on with 4-bit weights and 8-bit activations simulated.
version: 1
seed: 0
model: {name: convnet}
data: {name: digits, batch_size: 32}
stages:
  - train:
      epochs: 8
      optimizer: {name: AdamW, lr: 1e-2}
      scheduler: OneCycleLR
  - qat:
      config_list:
        - {op_types: [default], quant_bits: 4, group_size: 1024}
      train:
        epochs: 3
        optimizer: {name: AdamW, lr: 1e-3}
        scheduler: OneCycleLR
