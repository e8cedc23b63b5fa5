-- Returns hints for a --gres that was meant as a fraction, which Slurm would refuse without saying why. We refuse
-- nothing here, since the site may have added a GRES since the settings were written.
local use = ...
local parser = use("request/parser")
local refusal = use("lib/refusal")
local settings = use("settings")
local spelling = use("lib/spelling")
local tres = use("lib/tres")

local function hint(item)
    local name, value = item.name, item.value
    local model, size = value:match("^([^:]+):([%d.]+[GgMm]i?[Bb]?)$")
    if name == "gpu" and model and not settings.gres_names[model] then
        return refusal.message("%s: gpu counts whole GPUs; for a part of one, write --gres=gpu:%s:1,%s:%s", item.bare,
            model, settings.memory_name, size)
    elseif name == "mps" and not settings.gres_types.mps then
        return refusal.message("%s: this cluster has fractions instead; write --gres=gpu_frac:%s%,mode:sm", item.bare,
            value:match("%f[%d]%d+$") or "25")
    elseif name == "gpu" then
        if value:find("^%d+[GgMm]$") or value:find("^0?%.%d+$") or settings.gres_names[value:match("^(.-):")] then
            return refusal.message("%s: gpu counts whole GPUs; for a part of one, write %s:20G or gpu_frac:25",
                item.bare, settings.memory_name)
        end
    elseif name ~= "" and name ~= "none" and not (tres.is_fraction(item) or settings.gres_types[name]) then
        local nearest = parser.MODES[name:lower()] and "mode:" .. name or spelling.nearest(name, settings.gres_names)
        return nearest and refusal.message("%s: unknown GRES; did you mean '%s'?", item.bare, nearest)
    end
end

return function(cli)
    local hints = {}
    local share = (cli.gpus or ""):match("0?%.%d+$")
    hints[1] = share and refusal.message("--gpus=%s: that counts whole GPUs; write --gres=gpu_frac:%s", cli.gpus, share)
    for _, item in ipairs(tres.split(cli.gres)) do
        hints[#hints + 1] = hint(item)
    end
    return hints
end
