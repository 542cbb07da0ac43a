"""The loopback server, the upstream client and the daemon: I/O, and no decisions."""
