"""Speed and size, as ratios measured side by side in one run. `make bench` runs them."""
