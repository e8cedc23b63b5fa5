-- Finds the earlier values of --gres that a job's last one has replaced, in its script, its environment and its command
-- line, and merges them (see request/gres_merging.lua).
local use = ...
local command_line = use("client/command_line")
local comment_marks = use("request/comment_marks")
local directives = use("request/directives")
local gres_merging = use("request/gres_merging")
local job_fields = use("lib/job_fields")
local tres = use("lib/tres")

local earlier_gres = {}

local VARIABLES = {sbatch = "SBATCH_GRES", salloc = "SALLOC_GRES", srun = "SLURM_GRES"}

-- For each heterogeneous component on the command line, the values of --gres in the environment and on that line. A
-- component's `own` has only those on the line.
local function typed_values(cli)
    local words, parts = command_line.words(), {{}}
    -- sbatch has one script, after its last component. Each component of an srun may have a command.
    for _, word in ipairs(cli.type == "sbatch" and command_line.divide(cli, words) or words) do
        if word == ":" then
            parts[#parts + 1] = {}
        else
            table.insert(parts[#parts], word)
        end
    end
    for index, part in ipairs(parts) do
        local own = cli.type == "sbatch" and part or command_line.divide(cli, part)
        parts[index] = directives.collect(own, {os.getenv(VARIABLES[cli.type])})
        parts[index].counts_gpus = directives.count_gpus(own)
        parts[index].own = directives.collect(own, {})
    end
    return parts
end

-- Whether the component at `offset` is to go without the size that it has inherited. Slurm gives every component the
-- environment's --gres, and gives the last one typed to the rest of the script's components. Such a size is meant only
-- for the components that ask for a GPU, if there are any.
local function goes_without(components, typed, offset)
    local count, has_any = math.max(#components, #typed), false
    for index = 1, count do
        local part = typed[math.min(index, #typed)]
        local is_shared = index >= #typed and count > #typed
        local asks = gres_merging.asks_for_gpu(components[index] or {}) or part.counts_gpus
            or not is_shared and gres_merging.asks_for_gpu(part.own)
        if asks and index == offset + 1 then
            return false
        end
        has_any = has_any or asks
    end
    return has_any and offset < count
end

local function without_fraction(value)
    local kept = {}
    for _, item in ipairs(tres.split(value)) do
        if not tres.is_fraction(item) then
            kept[#kept + 1] = item
        end
    end
    return #kept > 0 and tres.join(kept, "bare") or "none"
end

-- The start of sbatch's script, or nil if it came through a pipe, which sbatch has emptied.
local function read_script(cli)
    if cli.type ~= "sbatch" or (cli.wrap or "") ~= "" then
        return ""
    end
    local path = (cli.argv or {})[1] or "/dev/stdin"
    -- Opening a named pipe would wait for ever.
    local status = os.execute("test -f '" .. path:gsub("'", [['\'']]) .. "'")
    local file = (status == true or status == 0) and io.open(path, "rb")
    if file then
        local text = file:read(job_fields.SCRIPT_BYTES)
        file:close()
        return text
    end
end

-- Adds to the job's --gres what it would have replaced. If the script cannot be read, returns a text for `mark` below.
function earlier_gres.restore(cli, offset)
    if not (VARIABLES[cli.type] and tres.has_fraction(cli.gres)) then
        return nil
    end
    local script, typed = read_script(cli), typed_values(cli)
    local given = gres_merging.without_prefixes(cli.gres)
    local ignores_pbs = cli["ignore-pbs"] == "set"
    local components = directives.gres(script or "", ignores_pbs)
    local has_no_gpu = script and goes_without(components, typed, offset)
    local values = components[offset + 1] or {}
    for _, value in ipairs(typed[math.min(offset + 1, #typed)]) do
        values[#values + 1] = value
        -- Before Slurm 23.02, salloc does not show where its command begins.
        if cli.type == "salloc" and gres_merging.without_prefixes(value) == given then
            break
        end
    end
    if gres_merging.without_prefixes(values[#values]) == given and gres_merging.merge(values) ~= given then
        cli.gres = gres_merging.merge(values)
    end
    if has_no_gpu and gres_merging.is_addition(cli.gres) then
        cli.gres = without_fraction(cli.gres)
    end
    if not script and offset == 0 then
        for index, part in ipairs(typed) do
            typed[index] = gres_merging.merge(part)
        end
        return (ignores_pbs and gres_merging.IGNORES_PBS or "") .. table.concat(typed, " ")
    end
end

-- Asks job_submit, which sees the script, to check it. This must be the last change to the comment.
function earlier_gres.mark(cli, text)
    cli.comment = comment_marks.put(cli.comment, "unread", text)
end

return earlier_gres
