"""What the commands print: tables, progress, and one sentence's flows."""
