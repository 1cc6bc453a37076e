# DistilBERT for sentiment, cut to half its latency on this machine without training.
# The tables are SST-2's, with the columns `sentence` and `label`.
version: 1
model: {hf: distilbert/distilbert-base-uncased-finetuned-sst-2-english}
data:
  train: ../data/sst2/train.tsv
  test: ../data/sst2/dev.tsv
  limit: {validation: 512}
stages:
  - auto: {latency: 50%, calibration: 24}
