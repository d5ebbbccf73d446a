"""All that listens: gRPC, HTTP, the page and the metrics."""
