"""Changes to a loaded network that make it faster, and leave its attention the same."""
