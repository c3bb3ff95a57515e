"""A base model: its weights, its revision and its config, and whether an adapter fits it."""
