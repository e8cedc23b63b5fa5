-- Replaces this srun with one that lacks some options.
--
-- A step in a fraction fails if it has an option per GPU, and sees no GPU if it has any GPU binding. cli_filter can
-- neither unset those nor change the environment that they may come from. The second srun keeps the process of the
-- first, because a script signals that pid and waits for it, and Lua could pass no signal on to a child.
local use = ...
local command_line = use("client/command_line")
local refuse = use("lib/refusal").raise

local restart_srun = {}

-- This variable has the pid of an srun that has been restarted, so that it is not restarted for ever.
local MARK = "SLURM_FRACTION_RERUN"
local INSTEAD = "use --cpus-per-task, --mem and --ntasks-per-node instead"
-- Where distributions put Lua's modules. A user's LUA_PATH and LUA_CPATH may lead to those of another Lua.
local LUA = _VERSION:match("%d+%.%d+")
local SYSTEM_PATH = "/usr/share/lua/@/?.lua;/usr/share/lua/@/?/init.lua;"
local SYSTEM_CPATH = "/usr/lib64/lua/@/?.so;/usr/lib/x86_64-linux-gnu/lua/@/?.so;/usr/lib/aarch64-linux-gnu/lua/@/?.so;"

-- lua-posix is needed because Lua itself has no exec.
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

local function dropped_option(word, dropped)
    for name in pairs(dropped) do
        if command_line.gives(word, name) then
            return true
        end
    end
    return word:find("^%-G") ~= nil
end

-- Restarts srun, and never returns. `dropped` maps each option that is to go to its variable, `added` lists new
-- options, and `variables` maps names to the values that they are to have.
function restart_srun.without(cli, dropped, added, variables)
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
        if not (skip or is_dropped or word == "--") then
            words[#words + 1] = word
        end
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

return restart_srun
