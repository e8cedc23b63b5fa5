- name: Restore the site's files on the controller
  slurm_fraction_configure:
    conf_dir: "{{ slurm_fraction_conf_dir }}"
    state: restored
    set_limits: "{{ slurm_fraction_set_limits }}"
  when: inventory_hostname == slurm_fraction_primary
  register: slurm_fraction_configured

- name: Take it out of Slurm
  when: slurm_fraction_site.ours | length > 0 and not ansible_check_mode
  block:
    - name: Give every host the controller's files
      ansible.builtin.import_tasks: files.yml

    - name: Note that every daemon of Slurm has old files
      ansible.builtin.set_fact:
        slurm_fraction_stale: true

    - name: Restart Slurm
      ansible.builtin.import_tasks: restart.yml

- name: Find our services
  ansible.builtin.find:
    paths: /etc/systemd/system
    patterns: "{{ slurm_fraction_units }}"
    file_type: any
  register: slurm_fraction_found

- name: Remove our services
  ansible.builtin.include_tasks: remove_unit.yml
  loop: "{{ slurm_fraction_found.files | map(attribute='path') | map('basename') }}"

# After the agents have stopped, since this also takes their last notes out of Slurm.
- name: Delete fraction/ on the controller, once slurmctld says that it has let go of it
  slurm_fraction_configure:
    conf_dir: "{{ slurm_fraction_conf_dir }}"
    state: absent
  when:
    - inventory_hostname == slurm_fraction_primary
    - slurm_fraction_site.ours | length > 0 and not ansible_check_mode
  register: slurm_fraction_deleted
  until: slurm_fraction_deleted is succeeded
  retries: 6
  delay: 5

# A host that was left out of an earlier run may still name our hooks, and this task then fails.
- name: Delete fraction/
  slurm_fraction_files:
    conf_dir: "{{ slurm_fraction_conf_dir }}"
    state: absent
  when: not ansible_check_mode

- name: Delete our links in enroot
  ansible.builtin.file:
    path: "{{ item | join('/') }}"
    state: absent
  loop: "{{ slurm_fraction_enroot_places | product(slurm_fraction_enroot_links) | list }}"

- name: Delete our other files
  ansible.builtin.file:
    path: "{{ item }}"
    state: absent
  loop:
    - "{{ slurm_fraction_conf_dir }}/fraction.yaml"
    - "{{ slurm_fraction_cache }}"
    - "{{ slurm_fraction_stamps }}"

- name: Remove the package
  ansible.builtin.package:
    name: slurm-fraction
    state: absent
