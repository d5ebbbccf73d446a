"""All that fills a snapshot."""
