"""Having Slurm run our shell hooks and Lua plugins beside the site's own."""
