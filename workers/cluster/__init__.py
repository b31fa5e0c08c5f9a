"""What a Celery worker does with its jobs."""
