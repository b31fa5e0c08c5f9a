"""Of all maximum flows, the one closest to the capacities."""
