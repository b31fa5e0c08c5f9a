"""SVG for pages: its elements, and the diagrams and texts that are not charts."""
