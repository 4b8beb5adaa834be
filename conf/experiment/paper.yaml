# @package _global_
# The paper's models and routing, with plain fine-tuning.
defaults:
  - plain
  - _self_
  - override /router: paper
  - override /calibrator: per_class_isotonic

stages: [deberta, gemma2b, llama8b]
target:
  confidence: null
