"""Submissions, leases, the planner and the Redis that they live in. There is no coordinator process."""
