"""The `epaup-tx` command. A verb parses, calls the SDK and prints."""
