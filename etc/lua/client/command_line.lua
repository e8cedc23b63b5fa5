-- The command line of this sbatch, salloc or srun. cli_filter's options show only the last value of each.
local use = ...
local given = use("client/cli_options").given

local command_line = {}

-- The words after the program's name. The kernel bounds their size.
function command_line.words()
    local file = assert(io.open("/proc/self/cmdline", "rb"))
    local text, words = file:read("*a"), {}
    file:close()
    local first = text:find("\0", 1, true) + 1
    while first <= #text do
        local last = text:find("\0", first, true)
        words[#words + 1], first = text:sub(first, last - 1), last + 1
    end
    return words
end

-- The client's own words, and those of the command or script that it is to run.
function command_line.divide(cli, words)
    local own, command = {}, {}
    -- With --multi-prog, srun has added the text of that file to the command.
    local count = #(cli.argv or {}) - (cli["multi-prog"] == "set" and 1 or 0)
    for index, word in ipairs(words) do
        local list = index > #words - count and command or own
        list[#list + 1] = word
    end
    return own, command
end

-- Whether `word` gives the option `name`. Slurm takes any unambiguous abbreviation. Only those that reach into the
-- name's last part count here, since a shorter one could be another option's full name.
function command_line.gives(word, name)
    local typed = word:match("^%-%-([^=]*)") or word:match("^%-(%a)")
    return typed == name or (typed and name:sub(1, #typed) == typed and #typed > #(name:match("^.*%-") or name))
end

-- Whether the option is on srun's command line, as opposed to inherited.
function command_line.is_typed(cli, name)
    for _, word in ipairs((command_line.divide(cli, command_line.words()))) do
        if command_line.gives(word, name) then
            return true
        end
    end
    return false
end

-- Whether --ntasks or -n is on the command line.
function command_line.has_ntasks(cli)
    return command_line.is_typed(cli, "ntasks") or command_line.is_typed(cli, "n")
end

-- Whether srun was given a number of tasks in any way. cli_filter's options show one task also if none was given.
function command_line.has_task_count(cli)
    return (given(cli, "ntasks") or "1") ~= "1" or os.getenv("SLURM_NTASKS") or os.getenv("SLURM_NPROCS")
        or command_line.has_ntasks(cli)
end

return command_line
