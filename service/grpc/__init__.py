"""The Open Inference Protocol over gRPC. It needs the `grpc` extra."""
