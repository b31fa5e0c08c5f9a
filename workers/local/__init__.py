"""Running on one machine, with no broker."""
