"""Working out the text of every file that a site needs. Nothing here writes."""
