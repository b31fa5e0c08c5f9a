"""The settings and records that every stage shares."""
