"""Starting the workers, Redis and Flower, and keeping them running."""
