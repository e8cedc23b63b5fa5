"""The Lua files are replaced in an order that lets sbatch and slurmctld run meanwhile."""

import json
from pathlib import Path


def test_a_file_is_written_after_those_that_it_loads_and_old_ones_go_last(make_site):
    site = make_site().apply()
    lua, manifest = site.install / "lua", site.install / "manifest.json"
    order = [lua / "client/filter.lua", lua / "submit/new_job.lua", lua / "cli_filter.lua"]
    order += [lua / "cli_filter_entry.lua", site.etc / "job_submit.lua", lua / "reach.lua"]
    for path in order[:-1]:
        path.unlink()
    order[-1].write_text("-- As an earlier release named it.\n")
    record = json.loads(manifest.read_text())
    manifest.write_text(json.dumps({**record, "files": [*record["files"], "lua/reach.lua"]}))

    changed = [Path(change["path"]) for change in site.configure("--apply")["changes"]]
    assert [path for path in changed if path in order] == order
    assert not order[-1].exists()
