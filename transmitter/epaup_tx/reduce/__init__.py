"""Budgets: replacing an adapter with a nearby one that costs fewer bytes."""
