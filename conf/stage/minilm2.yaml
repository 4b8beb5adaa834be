defaults:
  - encoder
  - _self_

name: minilm2
model: cross-encoder/ms-marco-MiniLM-L6-v2
layers: 2
lr: 1e-4
