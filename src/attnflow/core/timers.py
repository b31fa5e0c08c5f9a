"""The cluster's timers, in seconds. All follow from `ATTNFLOW_LEASE_SECONDS`."""

import os

DEFAULT_LEASE = 15
# A worker that has not been heard from for this long is gone, and so is its claim on a job.
LEASE = max(int(os.environ.get("ATTNFLOW_LEASE_SECONDS") or DEFAULT_LEASE), 1)
BEAT = LEASE / 5  # Between a worker's heartbeats, so that losing one does no harm.
PATROL = LEASE / 15  # Between two searches for expired leases and lost messages.
# How long to wait for a message to arrive, a store to come back, or a job to end after SIGTERM.
GRACE = LEASE * 2 / 3
BLOCKED = LEASE * 4 / 3  # Before a worker that could not serve a run tries again.
