# Calibrator × router, in a work directory that has trained stages or a score table:
#   wandb sweep sweeps/routing.yaml, then the `wandb agent` command that it prints.
method: grid
metric:
  name: calibration/cost  # Cross-validated, at the remembered target.
  goal: minimize
parameters:
  calibrator:
    values: [per_class_isotonic, isotonic, temperature, platt, none]
  router:
    values: [paper, fused]
command: ["${env}", autorel, cascade, logger=wandb, trial=true, "${args_no_hyphens}"]
