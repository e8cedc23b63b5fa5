# slurm-fraction's settings. Run `slurm-fraction configure` after each change.
# Every key is optional; the commented lines show a default or an example.
version: 1

# The memory of each GPU type in slurm.conf, as `nvidia-smi --query-gpu=memory.total --format=csv` gives it.
# On a GPU node, configure reads the sizes of that node's types from the driver.
models:
#  h100: {memory: 81559M}
#  a100: {memory: 40G, reserve: 1G}

# The NVIDIA driver on the GPU nodes. Submission refuses the options that it is too old for.
#driver: 615

# What slurm.conf does not say about some nodes.
nodes:
#  - names: gpu[01-04]
#    model: a100        # for GPUs that have no type in slurm.conf
#    driver: 580
#    share: true        # before Slurm 25.05, only these nodes take fractions, and no whole-GPU jobs
#    sm_gpus: all       # these GPUs run mode:sm; or a list of indices, such as [2, 3]

# Names that users can ask for, as in --gres=gpu_mem:small.
profiles:
#  small: gpu_mem:10G

#mix_whole_gpus: true        # a node takes both kinds of job; the default from Slurm 25.05
#spread: true                # or false: pack fractions onto as few GPUs as possible
#fraction_partitions: {gpu: gpu-shared}  # a partition for gpu's fractions, in which they spread over nodes
#shard_size: 256M
#min_size: 1G
#enforcement: best           # or hard: refuse a fraction that the driver cannot cap
#record_field: AdminComment  # SystemComment where configure finds Jobstats
#metrics_listen: 127.0.0.1:9835
