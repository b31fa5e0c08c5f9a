"""The tables and views, and the formats that they have had."""
