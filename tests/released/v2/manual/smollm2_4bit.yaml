# From a name on the hub to a folder with four-bit weights, which stock transformers loads.
# It needs the extra `compressed`. The weights stay on disk, and one block is in memory at a time.
version: 1
model: {hf: HuggingFaceTB/SmolLM2-135M-Instruct, offload: true}
data:
  train: ../data/wikitext2/valid.txt
  test: ../data/wikitext2/test.txt
  limit: {validation: 8, test: 24}
stages:
  - quantize: {bits: 4}
export: pretrained
