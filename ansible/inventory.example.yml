all:
  vars:
    slurm_fraction_package: /srv/slurm-fraction_0.2.0-1_all.deb
    slurm_fraction_settings:
      models:
        h100: {memory: 81559M}
      driver: 615
      nodes:
        - {names: "gpu[01-04]", share: true}
  children:
    slurm_controllers:
      hosts:
        head:
    slurm_gpu_nodes:
      hosts:
        gpu[01:04]:
    slurm_nodes:
      hosts:
        cpu[01:16]:
    slurm_logins:
      hosts:
        login1:
