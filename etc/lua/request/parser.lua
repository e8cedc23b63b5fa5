-- The only parser of the users' syntax. It turns the items of --gres into a request, which the code calls `wanted`, or
-- `fraction` once it is being placed.
--
-- A request has any of `size` and `ceiling` (amounts, see sizes.lua; a size may be {auto = true}), `mode`, `gpus`,
-- `model`, `sm_max`, `weight`, `idle_hours` and `retries`. For each of those, `said` has the item that the user wrote,
-- to quote in a refusal.
local use = ...
local refusal = use("lib/refusal")
local settings = use("settings")
local sizes = use("request/sizes")
local spelling = use("lib/spelling")
local tres = use("lib/tres")

local refuse = refusal.raise
local parser = {}

local MODES = {timeslice = "timeslice", ["time-slicing"] = "timeslice", sm = "sm", ["sm-sharing"] = "sm"}
parser.MODES = MODES
local NOUNS = {
    size = "the size", ceiling = "the burst ceiling", mode = "the mode", gpus = "the number of GPUs",
    model = "the GPU model", sm_max = "the SM ceiling", weight = "the weight", idle_hours = "the idle time",
    retries = "the number of retries",
}
-- This many doublings lead from the smallest fraction to more than any GPU has.
local MOST_RETRIES = 16

-- Slurm lets a job name the same GPUs in --gres and in --gpus-per-node, and sends both in one list.
local MAY_REPEAT = {gpus = true, model = true}

local function set(wanted, key, value, said)
    if wanted[key] ~= nil and not (MAY_REPEAT[key] and wanted[key] == value) then
        refuse("%s and %s both give %s; keep one of them", wanted.said[key], said, NOUNS[key])
    end
    wanted[key], wanted.said[key] = value, said
end

local function set_mode(wanted, word, said)
    local mode = MODES[word:lower()]
    if not mode then
        refuse("%s: unknown mode '%s'; %s", said, word, spelling.suggest(word, MODES))
    end
    set(wanted, "mode", mode, said)
end

-- Reads the mode at the start of a value such as "sm:20G", if it has one, and returns the rest.
local function after_mode(wanted, item)
    local word, rest = item.value:match("^([^:=]*)[:=](.*)$")
    if not word then
        return item.value
    end
    if MODES[rest:lower()] and sizes.looks_like_size(word) then
        refuse("%s: the mode comes first; write %s:%s:%s", item.bare, item.name, rest, word)
    elseif settings.models[word:lower()] then
        refuse("%s: a model is named apart; write gpu:%s:1,%s:%s", item.bare, word, item.name, rest)
    elseif word:find("^[%d.]") then
        refuse("%s: nothing can follow the size; put commas between items, as in gpu:1,%s:20G,mode:sm", item.bare,
            settings.memory_name)
    end
    set_mode(wanted, word, item.bare)
    return rest
end

local function whole_number(item, most)
    local number = item.value:find("^%d+$") and tonumber(item.value)
    if not number or number < 1 or number > most then
        refuse("%s: give a whole number from 1 to %s, this cluster's maximum", item.bare, most)
    end
    return number
end

-- For each name in --gres, the function that reads such an item into a request.
local readers = {}

local function read_profile(wanted, name)
    if wanted.in_profile then
        refuse("%s: a profile cannot name another profile; write its items out", name)
    end
    wanted.in_profile = true
    for _, item in ipairs(tres.split(settings.profiles[name])) do
        if not readers[item.name] then
            refuse("%s: unknown item; %s", item.bare, spelling.suggest(item.name, readers))
        end
        readers[item.name](wanted, item)
    end
    wanted.in_profile = nil
end

local function new()
    return {said = {}}
end

-- What is wrong with the profile `name` taken alone, or nil.
function parser.profile_fault(name)
    if MODES[name] or sizes.looks_like_size(name) then
        return "its name reads as a size or a mode; choose another"
    elseif not name:find("^%w[%w_.-]*$") then
        return "its name may have only letters, digits, '_', '.' and '-'"
    elseif #tres.split(settings.profiles[name]) == 0 then
        return "it is empty; give items such as gpu_mem:10G,mode:sm"
    end
    local ok, problem = pcall(read_profile, new(), name)
    if not ok then
        return type(problem) == "table" and problem.refusal or error(problem, 0)
    end
end

function readers.gpu_mem(wanted, item)
    local text = after_mode(wanted, item)
    local name = text:lower()
    if settings.profiles[name] then
        local fault = not wanted.in_profile and parser.profile_fault(name)
        if fault then
            error({refusal = refusal.message("%s: this profile is faulty (", item.bare) .. fault
                .. "); give a size instead, and ask your administrator to mend it in fraction.yaml"}, 0)
        end
        return read_profile(wanted, name)
    elseif name == "auto" then
        return set(wanted, "size", {auto = true}, item.bare)
    elseif MODES[name] then
        refuse("%s: the size is missing; write %s:20G, for example", item.bare, item.bare)
    elseif text:find("^%a") and next(settings.profiles) then
        refuse("%s: neither a size, such as 20G or auto, nor a profile; %s", item.bare,
            spelling.suggest(text, settings.profiles))
    end
    set(wanted, "size", {mib = sizes.parse_mib(text, item.bare)}, item.bare)
end

readers.vram = readers.gpu_mem

function readers.gpu_frac(wanted, item)
    set(wanted, "size", {share = sizes.parse_share(after_mode(wanted, item), item.bare)}, item.bare)
end

function readers.gpu_mem_limit(wanted, item)
    set(wanted, "ceiling", {mib = sizes.parse_mib(item.value, item.bare)}, item.bare)
end

function readers.gpu_frac_limit(wanted, item)
    set(wanted, "ceiling", {share = sizes.parse_share(item.value, item.bare)}, item.bare)
end

function readers.mode(wanted, item)
    set_mode(wanted, item.value, item.bare)
end

function readers.gpu_sm(wanted, item)
    set(wanted, "sm_max", whole_number(item, settings.max_gpu_sm), item.bare)
end

function readers.gpu_weight(wanted, item)
    set(wanted, "weight", whole_number(item, settings.max_gpu_weight), item.bare)
end

function readers.gpu_idle(wanted, item)
    local hours = {value = item.value:match("^(%d+)[hH]$") or item.value, bare = item.bare}
    if settings.max_idle_hours == 0 then
        refuse("%s: this cluster grants no extra idle time; drop it", item.bare)
    end
    set(wanted, "idle_hours", whole_number(hours, settings.max_idle_hours), item.bare)
end

function parser.is_retry_count(number)
    return number >= 0 and number <= MOST_RETRIES and number % 1 == 0
end

function readers.gpu_retry(wanted, item)
    local number = item.value:find("^%d+$") and tonumber(item.value)
    if not (number and parser.is_retry_count(number)) then
        refuse("%s: give how often the job may run again at twice the size, as a whole number from 0 to %s", item.bare,
            MOST_RETRIES)
    end
    set(wanted, "retries", number, item.bare)
end

local function read_type_and_count(wanted, item)
    local gres_type, count = tres.type_and_count(item)
    if not count or count < 1 or count >= 2 ^ 31 then
        refuse("%s: the count must be a whole number from 1 up, as in %s", item.bare,
            item.name == "gpu" and "gpu:2" or "shard:8; to give a size, use " .. settings.memory_name .. ":20G")
    end
    if gres_type and settings.models[gres_type] then
        set(wanted, "model", gres_type, item.bare)
    elseif gres_type and settings.types[gres_type] then
        set(wanted, "model", settings.types[gres_type].model, item.bare)
        wanted.type_mode = settings.types[gres_type].mode
    elseif gres_type then
        refuse("%s: no shared GPU is of the model '%s'; %s", item.bare, gres_type,
            spelling.suggest(gres_type, settings.models))
    end
    return count
end

function readers.gpu(wanted, item)
    set(wanted, "gpus", read_type_and_count(wanted, item), item.bare)
end

function readers.shard(wanted, item)
    set(wanted, "size", {shards = read_type_and_count(wanted, item)}, item.bare)
end

local function mode_of(wanted)
    return wanted.mode or wanted.type_mode or "timeslice"
end

local function settle(wanted)
    local said = wanted.said
    if not wanted.size then
        local _, other = next(said)
        refuse("%s needs a size in the same --gres, such as %s:20G (a second --gres replaces the first)",
            said.mode or said.ceiling or said.sm_max or said.weight or said.retries or other, settings.memory_name)
    end
    if wanted.mode and wanted.type_mode and wanted.mode ~= wanted.type_mode then
        refuse("%s: these GPUs run mode:%s, not %s; name the model, %s, instead of the type",
            said.model, wanted.type_mode, said.mode, wanted.model)
    end
    wanted.mode = mode_of(wanted)
    wanted.gpus = wanted.gpus or 1
    if wanted.sm_max and wanted.mode ~= "sm" then
        refuse("%s needs mode:sm; add that, or drop gpu_sm", said.sm_max)
    elseif wanted.weight and wanted.mode ~= "timeslice" then
        refuse("%s needs mode:timeslice; with mode:sm, use gpu_sm", said.weight)
    end
    return wanted
end

-- Reads the items into `wanted`, and returns those that are neither GPUs nor part of a fraction.
local function read(wanted, items)
    local others = {}
    for _, item in ipairs(items) do
        tres.check_length(item.text)
        if tres.is_gpu_or_fraction(item) then
            readers[item.name](wanted, item)
        elseif item.name == "mps" then
            refuse("%s cannot be combined with a fraction; use mode:sm to run under MPS", item.bare)
        elseif item.bare ~= "" then
            others[#others + 1] = item
        end
    end
    return others
end

local function parse(items)
    local wanted = new()
    local others = read(wanted, items)
    return settle(wanted), others
end

-- The mode of items whose counts are not yet per node. What is wrong with them is left for `parse` to refuse.
function parser.mode(items)
    local wanted = new()
    pcall(read, wanted, items)
    return mode_of(wanted)
end

local previewed

-- Returns the request that is shown to the site's rule. Unless the rule changes the items, the next `parse` reuses this
-- result.
function parser.preview(items)
    local wanted, others = parse(items)
    previewed = {text = tres.join(items), wanted = wanted, others = others}
    return wanted
end

-- Returns the request, and the items that are neither GPUs nor part of a fraction.
function parser.parse(items)
    local known = previewed
    previewed = nil
    if known and known.text == tres.join(items) then
        return known.wanted, known.others
    end
    return parse(items)
end

return parser
