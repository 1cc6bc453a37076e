# distilgpt2 with two of every four weights cut from its blocks, without training, on WikiText-2.
version: 1
model: {hf: distilbert/distilgpt2}
data:
  train: ../data/wikitext2/valid.txt
  test: ../data/wikitext2/test.txt
  limit: {validation: 12, test: 24}
stages:
  - prune:
      pruning_algorithm: refit
      calibration: 8
      config_list:
        - {op_types: [Conv1D], pattern: 2:4}
