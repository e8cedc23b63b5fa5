-- Returns `use(name)`, which loads a module such as "lib/tres" from `directory` once. `require` would share its path
-- and its cache with the site's own script. A module receives `use` as its `...`, and `loaded` may hold modules in
-- advance.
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
