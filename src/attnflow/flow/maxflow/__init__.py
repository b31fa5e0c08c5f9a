"""The maximum flow's value and its minimum cut, by push-relabel."""
