# A trained encoder with exits on its lower layers. Pairs whose grade is already clear leave there.
_target_: autorel.stages.early_exit.EarlyExitStage
name: minilm_early  # The stage's name in the work directory.
teacher: minilm  # The fine-tuned stage that gets the exits. Its own weights and answers do not change.
pairs: null  # How many unlabelled pairs teach the exits; null chooses by the number and length of the training pairs.
