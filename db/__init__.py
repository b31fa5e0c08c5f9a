"""Tables, migrations, views, claims, bulk writes and queries, on SQLite and PostgreSQL."""
