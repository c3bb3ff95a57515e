"""Adapters inside a running trainer, copied so that training may go on. Start at models.py."""
