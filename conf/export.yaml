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
nested_limit: 10000
index: null
check_index: true
field: title
k: 10
relevant: null
negatives: 1
runs: null
score: null
rank: null
features: null
