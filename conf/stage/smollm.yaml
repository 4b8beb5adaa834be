defaults:
  - decoder
  - _self_

name: smollm
model: HuggingFaceTB/SmolLM2-135M-Instruct
lr: 5e-4
