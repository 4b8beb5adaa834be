defaults:
  - encoder
  - _self_

name: multilingual
model: cross-encoder/mmarco-mMiniLMv2-L12-H384-v1
