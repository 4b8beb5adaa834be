# LoRA on every linear layer, with a classification head on the last token.
defaults:
  - encoder
  - _self_

lora:
  r: 16
  alpha: 16
  dropout: 0.0
  qlora: false  # 4-bit frozen weights while training.
lr: 2e-4
head_lr_factor: 1
