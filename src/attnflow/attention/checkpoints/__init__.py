"""Finding a model, and what can be known of it without loading its weights."""
