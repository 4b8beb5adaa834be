# @package _global_
# Ungated stages that train and label on a CPU.
defaults:
  - override /trainer: cpu
  - _self_

stages: [minilm2, minilm]
