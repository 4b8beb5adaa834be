# The keys of train, cascade and fit. docs/keys.md says which command takes which.
defaults:
  - tables
  - _self_
  - data: file
  - stage: minilm
  - trainer: auto
  - logger: csv
  - router: fused
  - calibrator: auto
  - thresholds: sweep
  - experiment: null

stages: null
costs: null
price:
  hour: null
target:
  accuracy: null
  max_drop: null
  cost: null
  confidence: 0.9
scores: null
teacher: null
unlabelled: null
seed: 0
device: auto
restore: false
force: false
trial: false
