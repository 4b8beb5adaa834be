# @package _global_
# Plain fine-tuning: a fresh head and cross-entropy.
stage:
  keep_head: false
