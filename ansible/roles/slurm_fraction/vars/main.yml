slurm_fraction_primary: "{{ slurm_fraction_controllers | first }}"
slurm_fraction_dir: "{{ slurm_fraction_conf_dir }}/fraction"
# What each daemon of this host was last started with, so that a run which was cut short can be repeated.
slurm_fraction_stamps: /var/lib/slurm-fraction-ansible
slurm_fraction_cache: /var/cache/slurm-fraction
slurm_fraction_units: [slurm-fraction-agent.service, slurm-fraction-planner.service]
slurm_fraction_wanted_units: >-
  {{ (slurm_fraction_units[:1] if inventory_hostname in slurm_fraction_gpu_nodes else [])
     + (slurm_fraction_units[1:] if inventory_hostname == slurm_fraction_primary
        and slurm_fraction_units[1] in slurm_fraction_site.ours else []) }}
slurm_fraction_site: "{{ hostvars[slurm_fraction_primary].slurm_fraction_configured }}"
slurm_fraction_enroot_places: >-
  {{ [slurm_fraction_settings.paths.enroot_conf] if slurm_fraction_settings.paths.enroot_conf is defined
     else ['/etc/enroot', '/usr/local/etc/enroot'] }}
slurm_fraction_enroot_links:
  mounts.d/slurm-fraction.fstab: slurm-fraction.fstab
  hooks.d/slurm-fraction.sh: enroot_hook
