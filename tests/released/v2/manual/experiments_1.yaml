model: {name: lenet300}
data: {train: flowers.csv, columns: {label: species, ignore: [id]}}
stages:
  - train: {epochs: 20}
  - auto: {params: 20%}
