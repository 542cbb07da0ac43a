"""What happened: the one baseline, the causes of misses, and the lessons drawn."""
