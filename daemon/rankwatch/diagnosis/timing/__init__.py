"""Where the time goes: waits and who causes them, and bandwidth. Only durations on one clock are used."""
