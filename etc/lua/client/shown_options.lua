-- Returns the options of sbatch, salloc or srun as the site's own cli_filter rule is to see them, and a function that
-- carries the rule's changes over to the real options. See site_rules/disguise.lua.
local use = ...
local disguise = use("site_rules/disguise")
local given = use("client/cli_options").given
local proxies = use("site_rules/proxies")
local tres = use("lib/tres")

return function(cli, knows_shards)
    if not tres.has_fraction(cli.gres) then
        return cli
    end
    local items = tres.split(cli.gres)
    local wanted = disguise.parse(items)
    local how = {knows_shards = knows_shards, has_count = given(cli, "gpus") or given(cli, "gpus-per-node")}
    local list, restore, fraction = disguise.apply(items, wanted, disguise.shards(wanted), how)
    local shown = {gres = list, fraction = fraction}
    return proxies.overlay(cli, shown), function()
        if shown.gres ~= list then
            cli.gres = tres.join((restore(shown.gres)), "bare")
        end
    end
end
