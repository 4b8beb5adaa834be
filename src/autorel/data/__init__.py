"""Tables in and out, grade scales, splits, public sets and the demo catalogue."""
