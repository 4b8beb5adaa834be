name: optuna
trials: 300  # How many settings Optuna tries.
