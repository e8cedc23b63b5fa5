-- Refuses the options of Slurm that cannot go with a fraction. Each would otherwise fail with no clear reason, or give
-- the job whole GPUs.
local use = ...
local refuse = use("lib/refusal").raise
local settings = use("settings")
local tres = use("lib/tres")

local conflicts = {}

local function names_gpu(list)
    tres.check_length(list)
    return list ~= nil and list:find("%f[%w_]gpu%f[^%w_]") ~= nil
end

-- Slurm gives whole nodes to a job that has --core-spec or --thread-spec, even with a count of 0. Older releases hide
-- these options from job_submit, so cli_filter checks them too.
function conflicts.check_specialized(count)
    if count then
        refuse("--core-spec and --thread-spec would take the node's GPUs whole; drop them, or use --gres=gpu:1 "
            .. "instead of a fraction")
    end
end

function conflicts.check_cron(is_cron)
    if is_cron and settings.planner then
        refuse("Slurm lets nobody change a scrontab job, so the planner cannot place this fraction; have the "
            .. "entry run `sbatch --gres=...` instead")
    end
end

function conflicts.check(job)
    if names_gpu(job.tres_freq) then
        refuse("--gpu-freq cannot be combined with a fraction, since the GPU's clock is shared; drop it, or use "
            .. "--gres=gpu:1")
    elseif job.shared == 0 then
        refuse("--exclusive would take the node's GPUs whole; drop it, or use --gres=gpu:1 instead of a fraction")
    end
    conflicts.check_specialized(job.core_spec or job.thread_spec)
end

-- `binding` is the value of --gpu-bind or --tres-bind, for a job or step with `gpus` GPUs on each node.
function conflicts.check_binding(binding, gpus)
    if gpus > 1 and binding:find("ma[ps]k?_gpu") then
        refuse("a map or mask cannot bind tasks to fractions; use --gpu-bind=per_task:1 or --gpu-bind=single:N")
    end
end

return conflicts
