-- Returns whether a uid is root's or SlurmUser's. This code runs inside slurmctld, so SlurmUser is the owner of this
-- process.
local slurm_uid = 0
local status = io.open("/proc/self/status")
if status then
    slurm_uid = tonumber(status:read("*a"):match("\nUid:%s+%d+%s+(%d+)"))
    status:close()
end

return function(uid)
    return uid == 0 or uid == slurm_uid
end
