"""NVIDIA Dynamo's frontend as a peer. It speaks tokens to workers of its own, and no HTTP to engines."""
