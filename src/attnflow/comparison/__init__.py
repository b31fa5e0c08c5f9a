"""Two runs of one corpus, or two groups within one run, side by side."""
