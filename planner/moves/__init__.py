"""The things that the planner can do. Each offers options, priced as Bills."""
