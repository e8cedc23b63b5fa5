-- The options of sbatch, salloc and srun, as cli_filter shows them: all as text, given or not.
local use = ...
local hostlist = use("lib/hostlist")
local settings = use("settings")
local sizes = use("request/sizes")
local tres = use("lib/tres")

local cli_options = {}

cli_options.GPU_COUNTS = {"gpus", "gpus-per-node", "gpus-per-task", "gpus-per-socket"}
cli_options.PER_GPU = {"cpus-per-gpu", "mem-per-gpu", "ntasks-per-gpu", "gpu-bind", "tres-bind"}
-- How Slurm shows an option that was not given.
local UNSET = {
    [""] = true, ["0"] = true, ["1-0"] = true, ["-2"] = true, ["4294967294"] = true,
    unset = true, Unknown = true, None = true,
}

function cli_options.given(cli, name)
    local value = cli[name]
    return value and not UNSET[value] and value or nil
end

local given = cli_options.given

function cli_options.number(cli, name)
    return tonumber((given(cli, name) or ""):match("%d+$") or "")
end

-- Whether the options name GPUs in any way but --gres.
function cli_options.name_gpus(cli)
    for _, names in ipairs({cli_options.GPU_COUNTS, cli_options.PER_GPU}) do
        for _, name in ipairs(names) do
            if given(cli, name) then
                return true
            end
        end
    end
    return (given(cli, "tres-per-task") or ""):find("gres[:/]gpu%f[^%w_]") ~= nil
end

local function gpu_list(text)
    return text and ("gpu:" .. text:gsub(",", ",gpu:"))
end

-- The options in the form that job_submit gets them, as far as they concern GPUs.
function cli_options.as_job(cli)
    local least, most = (given(cli, "nodes") or ""):match("^(%d+)%-?(%d*)$")
    local list = given(cli, "nodelist") or ""
    -- A --nodelist with a slash names a file.
    local named = not list:find("/") and hostlist.expand(list, settings.node_count) or {}
    local size, unit = (given(cli, "mem-per-gpu") or ""):match("^(%d+)([MGT]?)$")
    local tasks = cli_options.number(cli, "ntasks")
    return {
        min_nodes = tonumber(least or "") or (#named > 0 and #named or nil),
        max_nodes = tonumber(most or "") or tonumber(least or ""),
        -- Slurm shows one task also if none was given.
        num_tasks = tasks ~= 1 and tasks or nil,
        ntasks_per_node = cli_options.number(cli, "ntasks-per-node"),
        ntasks_per_tres = cli_options.number(cli, "ntasks-per-gpu"),
        sockets_per_node = cli_options.number(cli, "sockets-per-node"),
        tres_per_job = gpu_list(given(cli, "gpus")),
        tres_per_task = gpu_list(given(cli, "gpus-per-task"))
            or (given(cli, "tres-per-task") or ""):match("gres[:/]gpu%f[^%w_][^,]*"),
        tres_per_socket = gpu_list(given(cli, "gpus-per-socket")),
        gpus_per_node = gpu_list(given(cli, "gpus-per-node")),
        cpus_per_gpu = cli_options.number(cli, "cpus-per-gpu"),
        mib_per_gpu = size and tonumber(size) * sizes.MIB_PER_UNIT[unit == "" and "m" or unit:lower()],
    }
end

-- Divides items into those that ask for GPUs or a fraction, and the others.
function cli_options.divide_gres(items)
    local ours, others = {}, {}
    for _, item in ipairs(items) do
        table.insert(tres.is_gpu_or_fraction(item) and ours or others, item)
    end
    return ours, others
end

-- A value for --gres: the text `first`, and then the items `others`.
function cli_options.join_gres(first, others)
    return #others > 0 and first .. "," .. tres.join(others, "bare") or first
end

return cli_options
