-- A program that `slurm-fraction configure` runs. `lua check_profiles.lua DIR < settings.lua` prints a line for each
-- faulty profile, where DIR is the folder that has job_submit.lua.
local directory = ...
local settings = dofile()
local use = dofile(directory .. "/lib/loader.lua")(directory, {settings = settings})
local parser = use("request/parser")
local refusal = use("lib/refusal")
local spelling = use("lib/spelling")

for _, name in ipairs(spelling.sorted_keys(settings.profiles)) do
    local fault = parser.profile_fault(name)
    if fault then
        print(refusal.message("profile '%s': ", name) .. fault)
    end
end
