"""Models that read images: alone, or in a prompt."""
