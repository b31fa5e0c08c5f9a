"""What a run's flow networks look like, apart from any solver."""
