"""Takes Claude Code's transcripts into the ledger, and reads from them what the ledger must not hold."""
