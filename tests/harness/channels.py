"""A gRPC client that is not ours, for calls that ours would never make."""

import grpc


def open_channel(target):
    """A channel to a sidecar's address, or to ``unix:`` and its socket."""
    options = [("grpc.default_authority", "localhost"), ("grpc.enable_http_proxy", 0)]
    return grpc.insecure_channel(target, options)
