"""Records in, run state out. Pure: no clock, file or socket is read here."""
