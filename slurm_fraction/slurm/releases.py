"""Every version of Slurm on which the Python code acts differently, and what changed in it.

Each name is the first version that has the change, so code asks `version >= NAME` or `version < NAME`.
A name with two numbers is a release. It can be compared with a release or with a whole version.
"""

# Scheduling

#: Slurm has the GRES `shard`. This is the oldest release that we support.
SHARDS = (22, 5)
#: The default SelectType is select/cons_tres. It was select/linear, which cannot place shards.
CONS_TRES_BY_DEFAULT = (23, 11)
#: The default PriorityType is priority/multifactor. It was priority/basic, which ignores SiteFactor.
MULTIFACTOR_BY_DEFAULT = (23, 11)
#: With MULTIPLE_SHARING_GRES_PJ in SelectTypeParameters, a job can have shards on several GPUs of a node.
SHARDS_ON_SEVERAL_GPUS = (23, 11)
#: With LL_SHARED_GRES in SelectTypeParameters, Slurm takes a job's shards from the least loaded GPU.
LEAST_LOADED_GPU = (23, 11)
#: A node can have RestrictedCoresPerGPU.
RESTRICTED_CORES = (24, 5)
#: This is the oldest release on which the planner may choose a fraction's GPU.
PLANNER_PLACEMENT = (24, 11)
#: Slurm preempts and backfills properly for a whole-GPU job on a node where fractions run.
MIXES_WHOLE_GPUS_SAFELY = (25, 5)
#: `scontrol update` can drain a single GPU of a node.
GPU_DRAIN = (26, 11)

# Prologs and launches

#: slurmd no longer loses the prolog of a job that starts again within seconds of its requeue.
QUICK_RESTART_KEEPS_PROLOG = (23, 2)
#: Slurm runs every Prolog and Epilog line of slurm.conf. It used to run only the last.
SEVERAL_PROLOGS = (24, 5)
#: cgroup.conf accepts CgroupPlugin=disabled. Before, slurmd had to load a plugin.
CGROUP_PLUGIN_DISABLED = (24, 5)
#: In every update of this release, slurmd counts seconds while it waits for a job's prolog to be launched.
#: Until 24.05.1 it counted wake-ups, so it could give up early.
PROLOG_WAIT_IN_SECONDS = (24, 11)
#: PrologFlags=DeferBatch implies Alloc.
DEFER_BATCH_IMPLIES_ALLOC = (26, 5)
#: Under PrologFlags=RunInJob, the prolog is told of a job's GPUs on every node, not only on the first.
RUN_IN_JOB_NAMES_GPUS = (26, 5)
#: `srun` fails if its job is cancelled while its launch waits for the prolog. It used to exit 0.
CANCEL_FAILS_SRUN = (26, 5, 2)

# Commands

#: `scontrol update` shows job_submit's reason for a refusal.
UPDATE_SHOWS_REFUSAL = (23, 2)
#: sacctmgr keeps the letter case of a job's comment. It used to store it in lower case.
SACCTMGR_KEEPS_CASE = (23, 2)
#: sacctmgr can change any run of a job, named by its SLUID. It used to reach only the newest run.
SACCTMGR_ADDRESSES_RUNS = (26, 5)

# Faults with shards, of which `check` warns

#: Slurm no longer takes a job's shards from several GPUs and then fails to allocate them.
MENDS_SPLIT_SHARDS = (22, 5, 6)
#: A restart of slurmctld no longer cancels, holds or misplaces jobs with shards.
MENDS_RESTART = (23, 2, 2)
#: Slurm no longer gives a GPU that holds shards to a whole-GPU job.
MENDS_DOUBLE_ALLOCATION = (23, 11, 5)
#: slurmctld can crash when a job with shards gets a node exclusively.
EXCLUSIVE_CRASH = (23, 11)
#: slurmctld no longer crashes when a job with shards gets a node exclusively.
MENDS_EXCLUSIVE_CRASH = (23, 11, 7)
#: When it chooses cores, Slurm no longer counts the shards of a GPU that a job has whole as free.
MENDS_CORE_CHOICE = (24, 5, 4)
#: The count of shards on each GPU stays right after a node has been invalid.
MENDS_COUNT_AFTER_INVALID = (25, 5, 0)
#: Slurm no longer picks a GPU that is too full for a task's shards, where a job may have several GPUs.
MENDS_FULL_GPU_CHOICE = (25, 5, 2)
#: Every fraction on a GPU can use that GPU's RestrictedCoresPerGPU.
MENDS_RESTRICTED_CORES = (25, 11, 3)
