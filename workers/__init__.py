"""The two stages, and the local runner and Celery app that drive them."""
