"""The databases that can hold a catalog, and the migration of its tables."""
