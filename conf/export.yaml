defaults:
  - tables
  - _self_

input: null
output: null
format: null
min_confidence: null
gains: null
queries: null
products: null
name: null
index: null
field: title
k: 10
relevant: null
negatives: 1
runs: null
score: null
rank: null
features: null
