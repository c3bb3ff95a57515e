"""The built-in engine. Start at engine.py."""
