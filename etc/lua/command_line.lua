-- The command line of this sbatch, salloc or srun. cli_filter's options show only the last value of each.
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

return command_line
