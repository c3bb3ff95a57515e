"""The epaup protocol: .proto files, which are the specification, and generated code."""
