-- Run by `slurm-fraction configure`, not by Slurm: `lua check_profiles.lua DIR < settings.lua` prints a line
-- for each faulty profile.
local directory = ...
local settings = dofile()
local use = dofile(directory .. "/modules.lua")(directory, {settings = settings})
local refusal = use("refusal")

for _, name in ipairs(refusal.names(settings.profiles)) do
    local fault = use("request").profile_fault(name)
    if fault then
        print(refusal.message("profile '%s': ", name) .. fault)
    end
end
