"""Figures as SVG whose marks are links. They take milliseconds, where Matplotlib takes seconds."""
