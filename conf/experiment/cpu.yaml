# @package _global_
# The default line-up, trained on the CPU even where there is a GPU.
defaults:
  - override /trainer: cpu
  - _self_
