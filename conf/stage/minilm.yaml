defaults:
  - encoder
  - _self_

name: minilm
model: cross-encoder/ms-marco-MiniLM-L6-v2
