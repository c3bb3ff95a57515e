"""llama.cpp: adapters converted to GGUF, in a llama-server that the receiver runs."""
