"""The forward pass, which gives plain attention."""
