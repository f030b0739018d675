"""What the user asked for: the object, its packages and options, and its policy."""
