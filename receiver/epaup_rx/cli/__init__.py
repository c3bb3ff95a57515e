"""The `epaup-rx` command. A verb parses, calls the SDK and prints."""
