model: {timm: resnet18.a1_in1k}
data: {train: photos/train, test: photos/test}  # a subfolder for each class
stages:
  - auto: {macs: 60%}
  - train: {epochs: 2, distill: true, optimizer: {name: AdamW, lr: 1e-4}}
