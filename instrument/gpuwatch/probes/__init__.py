"""One file for each thing that is hooked. A probe stamps events on the session's detector."""
