# Teach a pretrained image classifier your classes, and compress it to a fifth of its bytes.
# It needs: pip install "nni_compress[vision,report]"
# Check it with `nni-compress check FILE`, and run it with `nni-compress run FILE`.
version: 1

model:
  timm: resnet18.a1_in1k
  args: {num_classes: auto}  # a new head, with an output for each of your classes

data:
  train: path/to/images  # FILL IN: a folder that has a subfolder for each class
  test: 10%              # a share of `train` to hold out, or another folder

stages:
  - train: {epochs: 5, optimizer: {name: AdamW, lr: 1e-3}, scheduler: OneCycleLR}
  - auto: {bytes: 20%, methods: all, calibration: 16}  # or a latency, such as 30%
