# A stage's hyper-parameters, in a work directory that remembers its data:
#   wandb sweep sweeps/stage.yaml, then the `wandb agent` command that it prints.
method: bayes
metric:
  name: best/accuracy  # On the validation queries.
  goal: maximize
parameters:
  stage.lr:
    distribution: log_uniform_values
    min: 1.0e-5
    max: 2.0e-4
  stage.epochs:
    values: [2, 3, 5]
  stage.batch_size:
    values: [16, 32, 64]
command: ["${env}", autorel, train, stage=minilm, logger=wandb, trial=true, "${args_no_hyphens}"]
