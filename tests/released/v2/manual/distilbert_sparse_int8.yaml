# DistilBERT for sentiment, with 80% zeros in blocks of 1x4, in int8, on the sparse kernel.
# The tables are SST-2's, with the columns `sentence` and `label`.
version: 1
seed: 0
model: {hf: distilbert/distilbert-base-uncased-finetuned-sst-2-english}
data:
  train: ../data/sst2/train.tsv
  test: ../data/sst2/dev.tsv
  group_by_length: true
  limit: {validation: 512}
stages:
  - prune:
      pruner: agp
      pruning_algorithm: refit
      statistics_batch_num: 40
      config_list:
        - op_types: [Linear]
          op_partial_names: [.layer.]
          block_shape: [1, 4]
          initial_sparsity: 0.6
          final_sparsity: 0.8
          end_step: 750
          frequency: 250
      train:
        epochs: 4
        steps_per_epoch: 475
        optimizer: {name: AdamW, lr: 2e-4, fused: true}
        scheduler: {name: OneCycleLR, pct_start: 0.1, anneal_strategy: linear}
        distill: {weight: 0.9, hidden: 1}
  - qat:
      train:
        epochs: 1
        steps_per_epoch: 100
        optimizer: {name: AdamW, lr: 2e-5, fused: true}
        scheduler: {name: CosineAnnealingLR, interval: step}
        distill: {weight: 0.9, hidden: 1}
  - compile_sparse
