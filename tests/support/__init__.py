"""What the tests share: simulated relays, and real sidecars and ranks."""
