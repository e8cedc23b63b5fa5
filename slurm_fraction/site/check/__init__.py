"""`check`: finding the faults in a site's set-up, each with its remedy."""
