# Per-class isotonic for the paper's recipe. The default router maps each stage onto people's grades instead.
_target_: null
