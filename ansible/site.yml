- name: Fractional GPUs
  hosts: slurm_controllers:slurm_nodes:slurm_gpu_nodes:slurm_logins
  become: true
  gather_subset: [min]
  roles: [slurm_fraction]
