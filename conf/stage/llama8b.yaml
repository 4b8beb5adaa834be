defaults:
  - decoder
  - _self_

name: llama8b
model: meta-llama/Meta-Llama-3-8B
precision: bf16
gradient_checkpointing: true
lr: 1e-4
