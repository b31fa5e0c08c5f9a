"""One sentence's picture, drawn with Matplotlib."""
