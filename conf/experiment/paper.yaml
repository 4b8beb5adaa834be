# @package _global_
# The paper's models and routing, with plain fine-tuning.
defaults:
  - override /router: paper
  - override /calibrator: per_class_isotonic
  - plain
  - _self_

stages: [deberta, gemma2b, llama8b]
target:
  confidence: null
