"""Reads and writes the formats of others: requests, replies and transcripts."""
