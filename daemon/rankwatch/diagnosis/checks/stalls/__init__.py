"""Long waits, followed to where they end."""
