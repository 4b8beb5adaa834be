"""Grade scales, labelled pairs, splits, score tables and public data sets."""
