"""Tables in and out, whatever their file format."""
