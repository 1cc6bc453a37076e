model: {hf: HuggingFaceTB/SmolLM2-135M-Instruct, offload: true}
data: {train: corpus.txt, limit: {validation: 8, test: 24}}
stages:
  - quantize: {bits: 4}
export: pretrained
