name: fixed
tau: null  # One for each stage.
