# Compress a language model to a fifth of its bytes, without training.
# It needs: pip install "nni_compress[compressed,report]"
# Check it with `nni-compress check FILE`, and run it with `nni-compress run FILE`.
version: 1

model:
  hf: HuggingFaceTB/SmolLM2-135M-Instruct

data:
  train: path/to/corpus.txt  # FILL IN: plain text like that which the model will meet
  test: 10%                  # a share of `train` to hold out, or another file
  limit: {validation: 32, test: 256}  # in windows of 256 tokens

stages:
  - auto: {bytes: 20%, methods: all, uniform: true, calibration: 16}  # shapes that a config has

export: pretrained
