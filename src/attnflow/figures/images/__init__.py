"""Maps of cells, laid over their images."""
