-- In Slurm a --gres replaces the one before it: the script's, then the environment's, then the command line's. A user
-- who adds a size means to keep the script's GPUs and other GRES, so a fraction that names no `gpu` adds to those.
local use = ...
local carrier = use("carrier")
local command_line = use("command_line")
local directives = use("directives")
local refuse = use("refusal").raise
local tres = use("tres")

local earlier_gres = {}

local VARIABLES = {sbatch = "SBATCH_GRES", salloc = "SALLOC_GRES", srun = "SLURM_GRES"}
-- A fraction takes the place of these, as it does of an earlier fraction.
local SUPERSEDED = {none = true, mps = true, ["gpu:0"] = true}
-- slurmctld holds its locks while it reads a mark, once for each component of the script.
local LONGEST_MARK, MARK_BYTES_IN_ALL = 4096, 16384
-- A mark begins with this after --ignore-pbs.
local IGNORES_PBS = "ignore-pbs "

local function bare(list)
    return tres.join(tres.split(list), "bare")
end

local function is_addition(value)
    local has_fraction = false
    for _, item in ipairs(tres.split(value)) do
        if item.name == "gpu" then
            return false
        end
        has_fraction = has_fraction or tres.is_fraction(item)
    end
    return has_fraction
end

-- The items that the last of `values` takes over from those before it.
local function kept_items(values)
    local kept, named = {}, {}
    for index = #values, 1, -1 do
        local items = tres.split(values[index])
        for _, item in ipairs(index < #values and items or {}) do
            if not (named[item.name] or tres.is_fraction(item) or SUPERSEDED[item.name] or SUPERSEDED[item.bare]) then
                kept[#kept + 1] = item
            end
        end
        if not is_addition(values[index]) then
            break
        end
        for _, item in ipairs(items) do
            named[item.name] = true
        end
    end
    return kept
end

-- What `values` come to, as one --gres.
local function merge(values)
    local kept, last = kept_items(values), bare(values[#values])
    return #kept > 0 and tres.join(kept, "bare") .. "," .. last or last
end

-- For each heterogeneous component on the command line, the values of the environment and of that line.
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

-- Whether a component's values ask for a GPU, whole or shared.
local function asks_for_gpu(values)
    for _, item in ipairs(tres.split(values[1] and merge(values))) do
        if tres.is_fraction(item) or item.name == "mps" or (item.name == "gpu" and item.bare ~= "gpu:0") then
            return true
        end
    end
    return values.counts_gpus
end

-- Slurm gives every component the environment's --gres, and the last one typed to the rest of the script's. Such a
-- size is meant for the components that ask for a GPU, if there are any. Returns whether this one is to go without.
local function goes_without(components, typed, offset)
    local count, has_any = math.max(#components, #typed), false
    for index = 1, count do
        local part = typed[math.min(index, #typed)]
        local is_shared = index >= #typed and count > #typed
        local asks = asks_for_gpu(components[index] or {}) or part.counts_gpus
            or not is_shared and asks_for_gpu(part.own)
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
        kept[#kept + 1] = not tres.is_fraction(item) and item or nil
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
        local text = file:read(directives.HEADER_BYTES)
        file:close()
        return text
    end
end

-- In the client: gives the job's --gres what it would have replaced. If the script cannot be read, returns a text
-- for `earlier_gres.mark`.
function earlier_gres.restore(cli, offset)
    if not (VARIABLES[cli.type] and tres.has_fraction(cli.gres)) then
        return nil
    end
    local script, typed, given = read_script(cli), typed_values(cli), bare(cli.gres)
    local ignores_pbs = cli["ignore-pbs"] == "set"
    local components = directives.gres(script or "", ignores_pbs)
    local has_no_gpu = script and goes_without(components, typed, offset)
    local values = components[offset + 1] or {}
    for _, value in ipairs(typed[math.min(offset + 1, #typed)]) do
        values[#values + 1] = value
        -- Before Slurm 23.02, salloc does not show where its command begins.
        if cli.type == "salloc" and bare(value) == given then
            break
        end
    end
    if bare(values[#values]) == given and merge(values) ~= given then
        cli.gres = merge(values)
    end
    if has_no_gpu and is_addition(cli.gres) then
        cli.gres = without_fraction(cli.gres)
    end
    if not script and offset == 0 then
        for index, part in ipairs(typed) do
            typed[index] = merge(part)
        end
        return (ignores_pbs and IGNORES_PBS or "") .. table.concat(typed, " ")
    end
end

-- Asks job_submit, which sees the script, to check it. This must be the last change to the comment.
function earlier_gres.mark(cli, text)
    cli.comment = carrier.put(cli.comment, "unread", text)
end

local function check_component(values, typed, is_heterogeneous)
    values[#values + 1] = typed ~= "" and typed or nil
    local kept = tres.join(kept_items(values), "bare")
    -- One GPU of any model is what a fraction has anyway.
    if kept == "" or kept == "gpu" or kept == "gpu:1" then
        return
    end
    refuse("a later --gres would replace the script's %s, which sbatch cannot keep for a script from a pipe; give the "
        .. "script as a file" .. (is_heterogeneous and "" or ", or write --gres=%s"), kept, merge(values))
end

-- The client has given the size to every component from `first` on, also to those that should go without.
local function check_shared_size(components, first)
    local has_any, has_all = false, true
    for index, values in ipairs(components) do
        local asks = asks_for_gpu(values)
        has_any, has_all = has_any or asks, has_all and (asks or index < first)
    end
    if has_any and not has_all then
        refuse("sbatch cannot tell which components of a script from a pipe ask for a GPU; give the script as a file")
    end
end

-- In job_submit: refuses a job whose script has lost GRES, and takes the mark out of its comment. The site's rules
-- in the client have judged the job without those GRES, so it is too late to add them.
function earlier_gres.check(job, position)
    local _, _, text = carrier.take(job.comment:sub(position, position + LONGEST_MARK))
    job.comment = job.comment:sub(1, math.max(0, position - 2))
    if not (text and job.script) then
        return
    end
    local ignores_pbs = text:sub(1, #IGNORES_PBS) == IGNORES_PBS
    local typed, components = {}, directives.gres(job.script, ignores_pbs)
    for value in (text:sub(ignores_pbs and #IGNORES_PBS + 1 or 1) .. " "):gmatch("([^ ]*) ") do
        typed[#typed + 1] = value
    end
    if #components > #typed and is_addition(typed[#typed]) then
        check_shared_size(components, #typed)
    end
    local bytes = 0
    for index, values in ipairs(components) do
        local value = typed[math.min(index, #typed)]
        bytes = bytes + #value
        if #values > 0 and bytes <= MARK_BYTES_IN_ALL then
            check_component(values, value, #components > 1 or #typed > 1)
        end
    end
end

return earlier_gres
