"""What the trainer shares with rankwatch's other processes. Standard library only."""
