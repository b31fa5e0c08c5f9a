"""The options of a run: how they are declared and checked, and what each score needs."""
