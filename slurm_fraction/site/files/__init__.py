"""Where our files lie, and how to render, edit, write and restore a site's files."""
