-- Which jobs count as runs of the same work, for gpu_mem:auto.
-- slurm_fraction/usage/report/figures/names.py is the same rule for `report --by name`.

-- Reading more of a name would slow submission.
local NAME_BYTES = 200

-- What Slurm and other tools call a job that its user did not name. srun and salloc take the command's name.
local DEFAULT_NAMES = {}
for name in ([[
    wrap sbatch srun salloc interactive no-shell allocation stdin (null)
    bash sh zsh csh tcsh ksh dash fish env time timeout nohup
    python ipython perl julia java R Rscript matlab uv conda mamba micromamba pixi poetry
    torchrun accelerate deepspeed mpirun mpiexec apptainer singularity enroot podman docker
    submitit dask-worker spawner-jupyterhub jupyterhub-singleuser jupyter jupyter-lab jupyter-notebook
]]):gmatch("%S+") do
    DEFAULT_NAMES[name] = true
end

local UUID = ("%x"):rep(8) .. ("%-" .. ("%x"):rep(4)):rep(3) .. "%-" .. ("%x"):rep(12)
local UUID_BYTES = 36

local function starts_with(text, start)
    return text:sub(1, #start) == start
end

local function before(text, mark)
    return text:sub(1, (text:find(mark, 1, true) or #text + 1) - 1)
end

local function is_default(name)
    local command = name:match("^/.*/(.*)$") or name
    return DEFAULT_NAMES[command] or command:find("^python[%d.]+$")
        -- These are the names of Open OnDemand's apps and of Parsl's blocks of workers.
        or name:find("sys/dashboard/", 1, true) or starts_with(name, "parsl.")
end

-- Snakemake names every job of a workflow's run by one UUID, perhaps after a prefix, and has the rule in the comment.
local function snakemake_rule(name, comment)
    local rule = comment:sub(1, NAME_BYTES):match("^rule_([%w_.-]+)")
    return rule and "snakemake " .. name:sub(1, -UUID_BYTES - 1) .. before(rule, "_wildcards_")
end

-- The part of a job's name that stays the same from one run to the next, or nil if there is none.
local function work_of(job)
    local name = job.name and job.name:sub(1, NAME_BYTES)
    if not name or is_default(name) then
        return nil
    elseif name:sub(-UUID_BYTES):find("^" .. UUID .. "$") then
        return snakemake_rule(name, job.comment or "")
    elseif starts_with(name, "nf-") then
        -- Nextflow adds each task's number or tag to the name of its process.
        return before(name, "_(")
    end
    -- Snakemake's generic executor writes snakejob.RULE.NUMBER.sh.
    return name:match("^(snakejob%.[%w_]+)%.%d+%.sh$") or name
end

-- Returns the key under which a job's runs are filed, as digits, or nil if the job's name says nothing of its work.
return function(job)
    local work = work_of(job)
    if not work then
        return nil
    end
    local hash = 0.0
    for index = 1, #work do
        hash = (hash * 257 + work:byte(index)) % 17592186044399
    end
    return string.format("%.0f", hash)
end
