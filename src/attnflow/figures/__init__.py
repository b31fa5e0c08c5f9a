"""Plots, terminal and notebook views, and the report."""
