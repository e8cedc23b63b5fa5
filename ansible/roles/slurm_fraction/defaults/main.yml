# docs/how-to/install.md describes these.
slurm_fraction_state: present
slurm_fraction_package: ""
slurm_fraction_settings: {}
slurm_fraction_set_limits: false
slurm_fraction_conf_dir: /etc/slurm
slurm_fraction_controllers: "{{ groups['slurm_controllers'] | default([]) }}"
slurm_fraction_gpu_nodes: "{{ groups['slurm_gpu_nodes'] | default([]) }}"
slurm_fraction_nodes: "{{ groups['slurm_nodes'] | default([]) + slurm_fraction_gpu_nodes }}"
