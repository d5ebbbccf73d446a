"""From findings to incidents: their life cycle, their evidence, and where they are kept."""
