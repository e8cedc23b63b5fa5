-- Loads the files beside this one, each once. `require` would share its path and its cache with the
-- site's own script. A module receives `use` as its `...`.
return function(directory, loaded)
    loaded = loaded or {}
    local function use(name)
        if loaded[name] == nil then
            loaded[name] = assert(loadfile(directory .. "/" .. name .. ".lua"))(use)
        end
        return loaded[name]
    end
    return use
end
