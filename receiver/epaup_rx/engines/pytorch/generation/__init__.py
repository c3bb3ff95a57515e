"""Answering an OpenAI request with a bound model."""
