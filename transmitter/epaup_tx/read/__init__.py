"""Reading whatever a user has into an `Adapter`. Start at reader.py."""
