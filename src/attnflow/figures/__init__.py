"""Everything that is shown: plots, terminal output, notebook views and HTML pages."""
