from slurm_fraction.cli import main

main(prog_name="slurm-fraction")
