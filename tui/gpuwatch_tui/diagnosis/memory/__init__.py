"""Works out why a job ran out of memory."""
