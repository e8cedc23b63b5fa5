-- Keeps a job's earlier output when it is retried. Only a client can make a job append to its files. The first run
-- must still start with empty ones, so the client tells job_submit of its choice, and that tells the TaskProlog.
local use = ...
local carrier = use("carrier")
local cli_options = use("cli_options")
local request = use("request")
local retry = use("retry")
local settings = use("settings")

local kept_output = {}

-- In the client: whether to append for a job with these GRES items.
function kept_output.is_needed(cli, items)
    if cli.type ~= "sbatch" or settings.appends or cli_options.given(cli, "open-mode") then
        return false
    end
    -- A mistake is left to job_submit, since the site's rule there may yet mend it.
    local ok, wanted = pcall(request.parse, items)
    local requeue = cli.requeue == "no-requeue" and 0 or cli_options.given(cli, "requeue") and 1 or nil
    return ok and retry.is_possible({script = "", requeue = requeue}, wanted)
end

-- This must follow any request that the comment carries.
function kept_output.append(cli)
    cli["open-mode"] = "append"
    cli.comment = carrier.put(cli.comment, "truncate", "")
end

return kept_output
