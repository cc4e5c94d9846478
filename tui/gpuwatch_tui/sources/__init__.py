"""Where state comes from: journals, sockets and the hardware of this machine."""
