"""The kinds of stage: how each is made, fingerprinted and opened. No other package asks which kind a stage is."""
