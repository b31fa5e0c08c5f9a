"""Charts for pages, reports and papers. Each is a small description that Matplotlib draws."""
