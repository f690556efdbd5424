"""What the built-in ops share."""
