"""Makes one run of a job's processes, on one node or many."""
