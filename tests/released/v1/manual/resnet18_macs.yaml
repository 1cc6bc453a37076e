# A pretrained ResNet-18, cut to 72% of its MACs without training. Each table has the columns `path`
# and `label`, an ImageNet class by index or name. Folders with a subfolder for each class work too.
version: 1
model: {timm: resnet18.a1_in1k}
data:
  train: ../data/photos/calibration.csv
  test: ../data/photos/eval.csv
  batch_size: 16
stages:
  - auto: {macs: 72%, calibration: 16}
