# Teach a pretrained text model your classes, cut it to 70% of its MACs, and train it again.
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
  - auto: {macs: 70%, uniform: true, calibration: 32}  # shapes that from_pretrained loads
  - train: {epochs: 1, distill: true, optimizer: {name: AdamW, lr: 2e-5}}

export: pretrained
