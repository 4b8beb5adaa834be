defaults:
  - decoder
  - _self_

name: gemma2b
model: google/gemma-2b
precision: bf16
gradient_checkpointing: true
