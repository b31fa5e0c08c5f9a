"""One reader per format. Each turns a file into `Row`s, which `records/` makes into sentences."""
