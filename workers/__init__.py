"""The kinds of job, and the local runner and Celery workers that carry them out."""
