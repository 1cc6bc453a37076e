# Cut a language model to 90% of its parameters, without training.
# It needs: pip install "nni_compress[transformers,report]"
# Check it with `nni-compress check FILE`, and run it with `nni-compress run FILE`.
version: 1

model:
  hf: distilbert/distilgpt2

data:
  train: path/to/corpus.txt  # FILL IN: plain text like that which the model will meet
  test: 10%                  # a share of `train` to hold out, or another file
  limit: {validation: 32, test: 256}  # in windows of 256 tokens

stages:
  - auto: {params: 90%, uniform: true, calibration: 16}  # shapes that from_pretrained loads

export: pretrained
