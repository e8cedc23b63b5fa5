-- Keeps a job's earlier output when it is retried. Only a client can make a job append to its files. The first run must
-- still start with empty files, so the client leaves a mark for submit/truncation.lua.
local use = ...
local cli_options = use("client/cli_options")
local comment_marks = use("request/comment_marks")
local parser = use("request/parser")
local retryable = use("request/retryable")
local settings = use("settings")

local kept_output = {}

-- Whether a job with these GRES items must be made to append to its output.
function kept_output.is_needed(cli, items)
    if cli.type ~= "sbatch" or settings.appends or cli_options.given(cli, "open-mode") then
        return false
    end
    -- A faulty request is left to job_submit, since the site's rule there may yet correct it.
    local ok, wanted = pcall(parser.parse, items)
    local requeue = cli.requeue == "no-requeue" and 0 or cli_options.given(cli, "requeue") and 1 or nil
    return ok and retryable.is_possible({script = "", requeue = requeue}, wanted)
end

-- This must be called after any request has been put into the comment, since the mark is looked for at its end.
function kept_output.append(cli)
    cli["open-mode"] = "append"
    cli.comment = comment_marks.put(cli.comment, "truncate", "")
end

return kept_output
