from rankwatch.history.carryovers import Carryover, CarryoverFiles, Carryovers

__all__ = ["Carryover", "CarryoverFiles", "Carryovers"]
