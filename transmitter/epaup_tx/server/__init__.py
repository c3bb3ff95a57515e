"""The running transmitter: the gRPC server and its background jobs."""
