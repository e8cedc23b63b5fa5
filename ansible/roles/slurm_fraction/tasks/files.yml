- name: Copy fraction/ and the files that configure edits
  slurm_fraction_files:
    conf_dir: "{{ slurm_fraction_conf_dir }}"
    ours: "{{ slurm_fraction_site.ours }}"
    theirs: "{{ slurm_fraction_site.theirs }}"
    settings: "{{ slurm_fraction_site.settings | default({}) }}"
  when: inventory_hostname != slurm_fraction_primary
