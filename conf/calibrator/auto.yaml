# Per-class isotonic for the paper's recipe, Platt scaling for a stage alone, and none on top of a fusion.
_target_: null
