version: 1
seed: 0
device: cpu
model:
  name: convnet
  args: {width: 4}
data:
  name: digits
  limit: {train: 64, validation: 32, test: 32}
  batch_size: 128
  validation: 0.1
  shift: 0
stages:
- train:
    epochs: 1
    optimizer: {name: AdamW}
- prune:
    pruner: l1
    config_list:
    - op_types: [default]
      sparsity: 0.5
- shrink: {}
- qat:
    config_list:
    - op_types: [default]
    train:
      epochs: 2
      optimizer: {name: AdamW}
metric: accuracy
higher_is_better: true
export: [safetensors]
