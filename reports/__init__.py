"""Stats, explain, audit, replay and the HTML report."""
