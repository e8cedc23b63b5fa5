"""Reading and selecting the rows of sacct's output."""
