-- Memory sizes and shares of a GPU, as people write them. Every unit is binary, as in Slurm.
local use = ...
local refuse = use("lib/refusal").raise
local settings = use("settings")

local sizes = {}

sizes.MIB_PER_UNIT = {k = 1 / 1024, m = 1, g = 1024, t = 1024 ^ 2, p = 1024 ^ 3}

-- The number at the start of `text`, and the rest. `tonumber` alone would also take "0x10", "1e9" and "inf".
local function leading_number(text)
    local digits, rest = text:match("^([+-]?[%d.]+) ?(.*)$")
    return digits and tonumber(digits:find(".", 1, true) and digits or digits .. ".0"), rest
end

function sizes.format(mib)
    if mib >= 1024 and mib % 256 == 0 then
        return string.format("%.12gG", mib / 1024)
    end
    return string.format("%.0fM", mib)
end

function sizes.format_shards(shards)
    return sizes.format(shards * settings.shard_mib)
end

-- Whether `text` would be read as a size, right or wrong, and so cannot name a profile.
function sizes.looks_like_size(text)
    local number, rest = leading_number(text)
    return number ~= nil and rest:lower():find("^[kmgtp%%]?i?b?$") ~= nil
end

-- Reads a size as MiB, rounding up. `item` is the text to quote in a refusal.
function sizes.parse_mib(text, item)
    local number, rest = leading_number(text)
    if number and number <= 0 and sizes.looks_like_size(text) then
        refuse("%s: the size must be more than zero; give one such as 20G", item)
    elseif number and rest == "%" then
        refuse("%s: this takes a size; for a share of a GPU, use gpu_frac:25 or gpu_frac_limit:80", item)
    elseif number and rest == "" and not settings.default_unit then
        refuse("%s: the size needs a unit; write %sG for GiB or %sM for MiB", item, text, text)
    end
    local unit = number and (rest == "" and settings.default_unit or rest:lower():match("^([kmgtp])i?b?$"))
    if not unit then
        refuse("%s: '%s' is not a size; give a number and a unit, such as 20G or 512M", item, text)
    end
    return math.ceil(math.min(number * sizes.MIB_PER_UNIT[unit], 2 ^ 50))
end

-- Reads "25", "25%" or "0.25" as 0.25.
function sizes.parse_share(text, item)
    local number, rest = leading_number(text)
    if not number or (rest ~= "" and rest ~= "%") then
        refuse("%s: '%s' is not a share of a GPU; write a quarter as 25 or 0.25", item, text)
    elseif number <= 0 then
        refuse("%s: the share must be more than zero; write a quarter as 25 or 0.25", item)
    elseif number == 1 and rest == "" then
        refuse("%s: 1 could mean 1% or a whole GPU; write 0.01, or use --gres=gpu:1", item)
    elseif number >= 100 then
        refuse("%s: the share must be below 100%; for a whole GPU, use --gres=gpu:1", item)
    end
    return (number > 1 or rest == "%") and number / 100 or number
end

-- An amount ({mib = ...}, {share = ...} or {shards = ...}) in shards, on a GPU that has `gpu_shards`.
function sizes.in_shards(amount, gpu_shards)
    if amount.share then
        -- In floating point, 0.29 * 100 falls just short of 29.
        return math.floor(amount.share * gpu_shards + 1e-9)
    end
    return amount.shards or math.ceil(amount.mib / settings.shard_mib)
end

return sizes
