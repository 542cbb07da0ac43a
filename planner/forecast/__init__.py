"""What is likely to come: pauses, remaining requests, and which results are needed again."""
