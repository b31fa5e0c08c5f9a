"""Images, and the cells that a model divides them into."""
