# The groups of presets. A command names those that it needs, and an experiment can override them.
defaults:
  - data: null
  - stage: null
  - trainer: null
  - logger: null
  - router: null
  - calibrator: null
  - thresholds: null
  - experiment: null
