"""Stand-ins and harnesses that the tests share."""
