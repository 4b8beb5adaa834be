name: fixed
tau: null  # For each stage, the confidence above which it answers.
