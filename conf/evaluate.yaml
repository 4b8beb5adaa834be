defaults:
  - _self_
  - logger: csv

workdir: runs/main
learning_curve: null
