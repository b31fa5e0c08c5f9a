"""Edge patching, on a Hugging Face decoder as it is."""
