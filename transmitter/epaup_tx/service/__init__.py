"""The transmitter: its catalog, its blobs, and the gRPC server over them."""
