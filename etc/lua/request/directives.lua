-- Finds the values of --gres in a batch script's directives and on a command line. Both plugins use this.
local use = ...
local job_fields = use("lib/job_fields")

local directives = {}

-- How many bytes of the directives that name GRES are read.
local GRES_BYTES = 8192

-- A directive's words, as sbatch reads quotes, backslashes and comments.
local function words_of(line)
    local words, word, quote, is_escaped = {}, {}, nil, false
    local function finish()
        if #word > 0 then
            words[#words + 1], word = table.concat(word), {}
        end
    end
    for char in line:gmatch(".") do
        if is_escaped then
            word[#word + 1], is_escaped = char, false
        elseif char == "\\" then
            is_escaped = true
        elseif char == quote then
            quote = nil
        elseif quote or not char:find("[%s#\"']") then
            word[#word + 1] = char
        elseif char == "#" then
            break
        elseif char:find("%s") then
            finish()
        else
            quote = char
        end
    end
    finish()
    return words
end

-- Adds the value of each --gres among `words` to `values`. The option cannot be abbreviated, since --gres-flags begins
-- alike.
function directives.collect(words, values)
    for index, word in ipairs(words) do
        values[#values + 1] = word == "--gres" and words[index + 1] or word:match("^%-%-gres=(.*)")
    end
    return values
end

-- Whether `text` may hold one of the options, other than --gres, that ask for GPUs.
local function may_count_gpus(text)
    return text:find("--gpus", 1, true) or text:find("-G", 1, true) or text:find("gres[:/]gpu")
end

-- Whether one of `words` is an option other than --gres that asks for GPUs.
function directives.count_gpus(words)
    for index, word in ipairs(words) do
        local value = word:match("^%-%-gpus[%a-]*=?(.*)") or word:match("^%-G(.*)")
        if word:find("^%-%-tres%-per%-t") then
            value = (word:match("=(.*)") or words[index + 1] or ""):match("gres[:/]gpu[^,]*")
        end
        value = value == "" and words[index + 1] or value
        if value and not value:find("%f[%w]0$") then
            return true
        end
    end
    return false
end

-- Returns a list for each heterogeneous component of a script. It has the component's values of --gres in their order,
-- and `counts_gpus` if another of its options asks for GPUs.
function directives.gres(script, ignores_pbs)
    local components, bytes, accelerators = {{}}, 0, nil
    for line in script:sub(1, job_fields.SCRIPT_BYTES):gmatch("[^\n]+") do
        local directive = line:match("^#SBATCH%s*(.*)") or line:match("^#SLURM%s*(.*)")
        if directive then
            local first = directive:match("^%S*"):lower()
            if first == "hetjob" or first == "packjob" then
                components[#components + 1] = {}
            end
            if directive:find("--gres", 1, true) or may_count_gpus(directive) then
                bytes = bytes + #directive
                if bytes > GRES_BYTES then
                    break
                end
                local words, values = words_of(directive), components[#components]
                directives.collect(words, values)
                values.counts_gpus = values.counts_gpus or directives.count_gpus(words)
            end
        elseif line:find("^#PBS") then
            accelerators = line:match("naccelerators=(%d+)") or accelerators
        elseif (line:match("%S") or "#") ~= "#" then
            break
        end
    end
    -- sbatch adds the GPUs of a #PBS directive to the script's --gres.
    if accelerators and #components == 1 and not ignores_pbs then
        local values = components[1]
        values[#values + 1] = (values[#values] and values[#values] .. "," or "") .. "gpu:" .. accelerators
    end
    return components
end

return directives
