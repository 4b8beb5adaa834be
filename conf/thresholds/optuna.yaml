name: optuna
trials: 300
