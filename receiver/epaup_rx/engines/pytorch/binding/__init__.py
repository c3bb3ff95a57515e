"""Putting an adapter's tensors into a PEFT model of its own."""
