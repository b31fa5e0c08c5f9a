"""Reading runs back: their status, rows and summaries."""
