"""One module per command. Hydra's config objects end here."""
