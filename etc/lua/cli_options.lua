-- The options of sbatch, salloc and srun, as cli_filter shows them: all as text, given or not.
local use = ...
local hostlist = use("hostlist")
local settings = use("settings")

local cli_options = {}

cli_options.GPU_COUNTS = {"gpus", "gpus-per-node", "gpus-per-task", "gpus-per-socket"}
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

-- The fewest nodes that the options allow, or nil for a range or a list of nodes that cannot be counted.
function cli_options.node_count(cli)
    if given(cli, "nodes") then
        local least, most = cli.nodes:match("^(%d+)%-?(%d*)$")
        return (most == "" or most == least) and tonumber(least) or nil
    end
    local list = given(cli, "nodelist") or ""
    -- With a slash, it names a file.
    local named = not list:find("/") and hostlist.expand(list, settings.node_count)
    local tasks, per_node = tonumber(given(cli, "ntasks") or ""), tonumber(given(cli, "ntasks-per-node") or "")
    return named and math.max(1, #named, tasks and per_node and math.ceil(tasks / per_node) or 1) or nil
end

return cli_options
