"""Labels in other tools' formats, and as training sets."""
