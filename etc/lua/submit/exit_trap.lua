-- Lets a shell script tell its node how it ends while the job still runs, so that Slurm never sees a job fail that is
-- about to be retried. A script that does not get the trap is retried from the epilog.
local use = ...
local job_fields = use("lib/job_fields")

local exit_trap = {}

-- The requeue's SIGTERM must not reach a handler of a script that has ended, which might submit the job again.
local TRAP = [[trap 'set -- $?; trap "" TERM; "${SLURM_FRACTION_ON_EXIT:-:}" $1 || :' EXIT; ]]
local SHELLS = {sh = true, bash = true, dash = true, zsh = true, ksh = true}
-- The kernel reads no more of a script's first line than this.
local INTERPRETER_BYTES = 256
-- A script that is also a program in another language starts that language's interpreter within its first few commands.
local OPENING_LINES = 4
local HANDING_OVER = {"exec", "python", "perl", "ruby", "node", "tclsh", "Rscript", "julia", "awk", "php", "lua", "run"}

local function is_plain_shell(line)
    local program, rest = line:match("^#![ \t]*(%S+)(.*)$")
    local name = program and program:match("^.*/(.*)$")
    for word in (rest or ""):gmatch("%S+") do
        if name == "env" then
            word = word:gsub("^%-S", "")
            if word:find("^[^-]") and not word:find("=", 1, true) then
                name = word:match("^.*/(.*)$") or word
            end
        elseif word == "--restricted" or (word:find("^%-%a+$") and word:find("[crst]")) then
            -- With these options the shell takes its commands from elsewhere, runs only one, or may not run our
            -- program.
            return false
        end
    end
    return SHELLS[name] == true
end

local function names_itself(line)
    return line:find("$0", 1, true) or line:find("${0", 1, true) or line:find("BASH_SOURCE", 1, true)
end

-- Whether the line may have another interpreter read the script.
local function hands_over(line)
    if not names_itself(line) then
        return false
    end
    for _, word in ipairs(HANDING_OVER) do
        if line:find("%f[%w]" .. word .. "%f[%A]") then
            return true
        end
    end
    return false
end

-- Whether the line may cut a payload out of the script by counting bytes, which the trap would shift.
local function counts_bytes(line)
    return names_itself(line) and (line:find("%f[%w]dd ") or line:find("tail +%-c") or line:find("--bytes", 1, true))
end

-- Whether the EXIT trap that ends up in force calls the agent. A trap of the script's own replaces ours.
function exit_trap.serves(script)
    local serves = false
    for line in script:sub(1, job_fields.SCRIPT_BYTES):gmatch("[^\n]+") do
        local own = line:find(TRAP, 1, true) == 1 and line:sub(#TRAP + 1) or line
        if own:find("%f[%w]trap ") and own:find(" EXIT%f[%W]") and not own:find("^[ \t]*#") then
            serves = own:find("SLURM_FRACTION_ON_EXIT", 1, true) ~= nil
        else
            serves = serves or own ~= line
        end
    end
    return serves
end

-- Returns the script with the trap, or nil to leave it alone.
function exit_trap.add(script)
    local header = script:sub(1, job_fields.SCRIPT_BYTES)
    if not is_plain_shell(header:sub(1, INTERPRETER_BYTES):match("^[^\n]*")) then
        return nil
    end
    local may_name_itself, start, seen = names_itself(header), nil, 0
    for position, line in header:gmatch("()([^\n]+)") do
        local first = line:match("[^ \t]")
        if first and first ~= "#" then
            start, seen = start or position, seen + 1
            if not may_name_itself then
                break
            elseif (seen <= OPENING_LINES and hands_over(line)) or counts_bytes(line) then
                return nil
            end
        end
    end
    -- A first command that opens with a quote or with // is a string or a comment in the script's other language.
    if not start or header:sub(start, start + #TRAP - 1) == TRAP or header:find("^[ \t]*/[/*]", start)
        or header:find("^[ \t]*[\"'][^$]", start) then
        return nil
    end
    return script:sub(1, start - 1) .. TRAP .. script:sub(start)
end

return exit_trap
