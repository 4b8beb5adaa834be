defaults:
  - encoder
  - _self_

name: deberta
model: microsoft/deberta-v3-base
lr: 2e-5
freeze_embeddings: false
attention_dropout: null
