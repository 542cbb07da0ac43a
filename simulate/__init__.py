"""Replays transcripts through the planner and its rivals, and stands in for the API."""
