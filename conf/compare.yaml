defaults:
  - tables
  - _self_

runs: null
labels: null
human: null
queries: null
products: null
output: null
score: null
rank: null
k: 10
gains: null
relevant: null
level: 0.9
by: []
annotate: true
depth: null
device: auto
workers: null
max_dollars: null
verbatim: false  # true leaves cells of causes.csv that a spreadsheet would run.
