"""What the commands do. Each is a typed function that takes paths or data frames, and returns a result."""
