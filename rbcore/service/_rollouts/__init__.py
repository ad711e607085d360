"""`RolloutQueue`: groups, late fields, lag and reservations, as additions to a queue."""
