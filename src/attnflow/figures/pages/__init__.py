"""HTML pages, as lists of sections. The explorer and the saved reports share them."""
