"""A reader for each format. Each turns a file into `Row`s, of which `fields.py` makes sentences."""
