-- Runs srun again without some options, and exits as that does.
--
-- A step in a fraction fails if it has an option per GPU, and sees no GPU if it has any GPU binding. cli_filter can
-- neither unset those nor change the environment that they may come from.
local use = ...
local refuse = use("refusal").raise

local rerun = {}

local MARK = "SLURM_FRACTION_RERUN"
-- Where setpriv is new enough, the end of the first srun is passed on to the second.
local SCRIPT = [[srun=$(readlink /proc/$PPID/exe)
! setpriv --pdeathsig TERM true 2>/dev/null || set -- setpriv --pdeathsig TERM
exec "$@" env ]]

local function quote(word)
    return "'" .. word:gsub("'", [['\'']]) .. "'"
end

-- srun's own arguments, and the command that it is to run.
local function command_line(cli)
    local file = assert(io.open("/proc/self/cmdline", "rb"))
    local text, own, command = file:read("*a"), {}, {}
    file:close()
    local first = text:find("\0", 1, true) + 1
    while first <= #text do
        local last = text:find("\0", first, true)
        own[#own + 1], first = text:sub(first, last - 1), last + 1
    end
    for _ = 1, #(cli.argv or {}) do
        table.insert(command, 1, table.remove(own))
    end
    return own, command
end

-- Whether the option is on srun's command line, as opposed to inherited.
function rerun.is_typed(cli, name)
    for _, word in ipairs((command_line(cli))) do
        if (word:match("^%-%-([^=]*)") or word:match("^%-(%a)")) == name then
            return true
        end
    end
    return false
end

-- `dropped` has each option's name with its variable. `added` lists options, and `variables` lists NAME=VALUE.
function rerun.without(cli, dropped, added, variables)
    local own, command = command_line(cli)
    local words, skip, is_repeat = {}, false, rerun.is_repeat()
    own[#own + 1] = "--"
    for _, variable in pairs(dropped) do
        words[#words + 1] = "-u " .. variable
    end
    for _, variable in ipairs(variables) do
        words[#words + 1] = quote(variable)
    end
    words[#words + 1] = MARK .. [[=$$ "$srun"]]
    for _, word in ipairs(own) do
        local name, value = word:match("^%-%-([^=]+)(=?)")
        name, value = name or (word:find("^%-G") and "gpus"), value or word:sub(3)
        if word == ":" or is_repeat then
            refuse("this step cannot have options per GPU or bind GPUs, since it runs in a fraction; write each "
                .. "option's name in full, or use --cpus-per-task, --mem and --ntasks-per-node instead")
        end
        words[#words + 1] = not (skip or dropped[name or ""] or word == "--") and quote(word) or nil
        skip = not skip and dropped[name or ""] and value == ""
    end
    for _, list in ipairs({added, {"--"}, command}) do
        for _, word in ipairs(list) do
            words[#words + 1] = quote(word)
        end
    end
    local status, how, number = os.execute(SCRIPT .. table.concat(words, " "))
    -- Lua 5.1 returns the status as wait() gives it.
    if type(status) == "number" then
        how, number = status % 128 > 0 and "signal", status % 128 > 0 and status % 128 or math.floor(status / 256)
    end
    os.exit(how == "signal" and 128 + number or number)
end

-- Whether this very process is such a second srun.
function rerun.is_repeat()
    local file = assert(io.open("/proc/self/stat"))
    local pid = file:read("*a"):match("^%d+")
    file:close()
    return os.getenv(MARK) == pid
end

return rerun
