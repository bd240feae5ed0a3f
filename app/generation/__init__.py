"""Text to tokens and back: the one path that every generating route takes."""
