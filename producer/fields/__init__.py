"""The values of a record's fields: nested ones, class names, and prompts built from them."""
