version: 1
seed: 0
device: cpu
model:
  name: convnet
  args: {width: 2}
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
    pruner: agp
    config_list:
    - op_names: [fc]
      final_sparsity: 0.5
      end_epoch: 2
    train:
      epochs: 2
      scheduler: {name: OneCycleLR}
      optimizer: {name: AdamW}
metric: accuracy
higher_is_better: true
export: [safetensors]
