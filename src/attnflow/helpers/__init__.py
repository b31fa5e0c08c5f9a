"""Small helpers that know nothing of attention or flows."""
