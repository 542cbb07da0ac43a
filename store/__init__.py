"""Everything on disk: the database, the config, the model table, and the way to the daemon."""
