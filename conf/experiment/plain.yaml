# @package _global_
# Plain fine-tuning: a fresh head and cross-entropy.
stage:
  keep_head: false
  head_lr_factor: 1
  attention_dropout: null
  freeze_embeddings: false
