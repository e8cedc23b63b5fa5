-- Replaces this srun with one that lacks some options.
--
-- A step in a fraction fails if it has an option per GPU, and sees no GPU if it has any GPU binding. cli_filter can
-- neither unset those nor change the environment that they may come from. The second srun keeps the process of the
-- first, because a script signals that pid and waits for it, and Lua could pass no signal on to a child.
local use = ...
local command_line = use("command_line")
local refuse = use("refusal").raise

local rerun = {}

local MARK = "SLURM_FRACTION_RERUN"
local INSTEAD = "use --cpus-per-task, --mem and --ntasks-per-node instead"
-- Where distributions put Lua's modules. A user's LUA_PATH and LUA_CPATH may lead to those of another Lua.
local LUA = _VERSION:match("%d+%.%d+")
local SYSTEM_PATH = "/usr/share/lua/@/?.lua;/usr/share/lua/@/?/init.lua;"
local SYSTEM_CPATH = "/usr/lib64/lua/@/?.so;/usr/lib/x86_64-linux-gnu/lua/@/?.so;/usr/lib/aarch64-linux-gnu/lua/@/?.so;"

-- Lua itself has no exec.
local function load_posix()
    package.path = SYSTEM_PATH:gsub("@", LUA) .. package.path
    package.cpath = SYSTEM_CPATH:gsub("@", LUA) .. package.cpath
    local is_loaded, posix = pcall(require, "posix")
    if not is_loaded then
        refuse("in a fraction, srun's options per GPU need the package lua-posix for Lua %s on this host; ask your "
            .. "administrator to install it, or " .. INSTEAD, LUA)
    end
    return posix
end

-- Whether `word` gives the option `name`. Slurm takes any clear abbreviation, and those that end in the name's last
-- part cannot be another option in full.
local function gives(word, name)
    local typed = word:match("^%-%-([^=]*)") or word:match("^%-(%a)")
    return typed == name or (typed and name:sub(1, #typed) == typed and #typed > #(name:match("^.*%-") or name))
end

local function dropped_option(word, dropped)
    for name in pairs(dropped) do
        if gives(word, name) then
            return true
        end
    end
    return word:find("^%-G") ~= nil
end

-- Whether the option is on srun's command line, as opposed to inherited.
function rerun.is_typed(cli, name)
    for _, word in ipairs((command_line.divide(cli, command_line.words()))) do
        if gives(word, name) then
            return true
        end
    end
    return false
end

-- `dropped` has each option's name with its variable, and `variables` each name with its value. `added` lists options.
function rerun.without(cli, dropped, added, variables)
    local own, command = command_line.divide(cli, command_line.words())
    local posix = load_posix()
    local pid = assert(posix.readlink("/proc/self"))
    local is_repeat = os.getenv(MARK) == pid
    local words, skip = {}, false
    own[#own + 1] = "--"
    for _, word in ipairs(own) do
        local is_dropped = dropped_option(word, dropped)
        if word == ":" or is_repeat then
            refuse("srun cannot apply these options per GPU, or this binding, to a fraction; " .. INSTEAD)
        end
        words[#words + 1] = not (skip or is_dropped or word == "--") and word or nil
        -- The option's value may be the next word.
        skip = not skip and is_dropped and (word == "-G" or word:find("^%-%-[^=]*$"))
    end
    for _, list in ipairs({added, {"--"}, command}) do
        for _, word in ipairs(list) do
            words[#words + 1] = word
        end
    end
    for _, variable in pairs(dropped) do
        posix.setenv(variable, nil)
    end
    for name, value in pairs(variables) do
        posix.setenv(name, value)
    end
    posix.setenv(MARK, pid)
    local _, reason = posix.exec(assert(posix.readlink("/proc/self/exe")), words)
    refuse("srun could not start itself again without its options per GPU (%s); " .. INSTEAD, reason)
end

return rerun
