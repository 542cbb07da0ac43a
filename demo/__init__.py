"""A generated session, and a mock of the Messages API to run it against."""
