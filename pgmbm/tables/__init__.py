"""A user's tables: their files, the meaning of their columns, and queries in their own terms."""
