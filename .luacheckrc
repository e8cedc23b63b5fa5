-- Only what Lua 5.1 to 5.4 all have.
std = "min"
read_globals = {"slurm"}
max_line_length = 120
