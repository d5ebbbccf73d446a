"""All wording, and the views that a terminal, a page and a trace draw."""
