# Teach a pretrained text model your classes, and compress it to a fifth of its bytes.
# It needs: pip install "nni_compress[transformers,report]"
# Check it with `nni-compress check FILE`, and run it with `nni-compress run FILE`.
version: 1

model:
  hf: distilbert/distilbert-base-uncased
  args: {num_labels: auto}  # an output for each of your classes

data:
  train: path/to/texts.csv  # FILL IN: a table with the columns `text` and `label`
  test: 10%                 # a share of `train` to hold out, or another table

stages:
  - train: {epochs: 2, optimizer: {name: AdamW, lr: 5e-5}}
  - auto: {bytes: 20%, methods: all, distill_steps: 100, calibration: 128}  # or a latency
