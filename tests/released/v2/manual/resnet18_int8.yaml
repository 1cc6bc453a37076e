# A pretrained ResNet-18 in 8-bit integers, without training, also written as an ONNX file. Each
# table has the columns `path` and `label`, an ImageNet class by index or name.
version: 1
model: {timm: resnet18.a1_in1k}
data:
  train: ../data/photos/calibration.csv
  test: ../data/photos/eval.csv
  batch_size: 16
stages:
  - quantize: {calibration: 8}
export: [safetensors, onnx]
