galaxy_info:
  author: The slurm-fraction authors
  description: Installs, changes, upgrades and removes slurm-fraction on a running Slurm cluster
  license: MIT
  min_ansible_version: "2.19"
dependencies: []
