# LoRA on every linear layer, with a classification head on the last token.
defaults:
  - encoder
  - _self_

lora:
  r: 16  # The rank of the adapters.
  alpha: 16  # The adapters are scaled by alpha / r.
  dropout: 0.0  # The dropout rate before the adapters.
  qlora: false  # Hold the frozen weights in 4 bits while training.
lr: 2e-4
head_lr_factor: 1
