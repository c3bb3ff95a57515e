"""The ways to a transmitter: gRPC, and HTTP for blobs."""
