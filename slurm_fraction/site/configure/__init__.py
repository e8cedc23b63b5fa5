"""`configure`: showing, applying and removing a site's set-up without harm to its jobs."""
