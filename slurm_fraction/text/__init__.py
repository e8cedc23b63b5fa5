"""Reading tables and times that people have saved, and writing for a terminal. Root loads none of it."""
