"""The database in a browser. Each page is a function from its address to its sections."""
