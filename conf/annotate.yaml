defaults:
  - tables
  - _self_

input: null
output: null
known: null
min_confidence: null
verbatim: false
dry_run: false
restart: false
device: auto
workers: null
max_dollars: null
chunk_rows: 32768
engine: local
ray:
  address: null
  actors: null
  devices: null
