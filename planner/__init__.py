"""Every decision, from one cost model. No sockets, clock or database."""
