"""From a record to the model's tokens, with any chat template, label or answer."""
