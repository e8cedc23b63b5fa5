/* A SPANK plugin that stands in for Slurm's cgroup plugins, ConstrainDevices included, and for the driver's
 * place in the system's search paths. It acts only inside slurmstepd.
 *
 * The few declarations are repeated here, since Slurm's headers may be absent or of another release. */
#include "link.h"
#include <sys/resource.h>

typedef void *spank_t;
enum { S_JOB_ID = 2, S_JOB_STEPID = 3, S_TASK_ID = 11 };
int spank_remote(spank_t);
int spank_get_item(spank_t, int, ...);
int spank_getenv(spank_t, const char *, char *, int);
int spank_setenv(spank_t, const char *, const char *, int);

const char plugin_name[] = "simulated_cgroups";
const char plugin_type[] = "spank";
const unsigned plugin_version = SLURM_VERSION;
const unsigned spank_plugin_version = 1;

static uint32_t job, step;
static char node[256];

static const char *job_variable(spank_t spank, const char *name)
{
	static char value[1 << 16];
	return spank_getenv(spank, name, value, sizeof value) ? "" : value;
}

/* Takes the mark that the simulator gave: an unused limit, which every descendant inherits. */
static void take_mark(int code, char *text)
{
	struct rlimit limit;
	if (!code && !getrlimit(RLIMIT_LOCKS, &limit)) {
		limit.rlim_cur = strtoull(text, NULL, 10);
		setrlimit(RLIMIT_LOCKS, &limit);
	}
	free(text);
}

static void add_to_path(spank_t spank, const char *variable, const char *subdirectory)
{
	char ours[PATH_MAX + 32], *both;
	const char *theirs = job_variable(spank, variable);
	sprintf(ours, "%s/%s", root, subdirectory);
	if (!strstr(theirs, ours) && asprintf(&both, "%s%s%s", ours, *theirs ? ":" : "", theirs) > 0) {
		spank_setenv(spank, variable, both, 1);
		free(both);
	}
}

int slurm_spank_init(spank_t spank, int argc, char **argv)
{
	char *text;
	if (spank_remote(spank) != 1 || spank_get_item(spank, S_JOB_ID, &job) ||
	    spank_get_item(spank, S_JOB_STEPID, &step))
		return 0;
	snprintf(node, sizeof node, "%s", getenv("SLURMD_NODENAME") ?: "");
	int code = ask(ONCE, &text, "slurm.step_start" FS "%s" FS "%u" FS "%u", node, job, step);
	take_mark(code, text);
	return 0;
}

int slurm_spank_task_init(spank_t spank, int argc, char **argv)
{
	char *text, ordinals[1024] = "";
	int task = 0;
	spank_get_item(spank, S_TASK_ID, &task);
	const char *devices = job_variable(spank, "CUDA_VISIBLE_DEVICES");
	int code = ask(ONCE, &text, "slurm.task_start" FS "%s" FS "%u" FS "%u" FS "%d" FS "%s", node, job, step,
		       task, devices);
	take_mark(code, text);
	/* Where it constrains devices, Slurm numbers a task's GPUs from 0. */
	for (int count = 0; !code && devices && *devices && count < 100; devices = strchr(devices + 1, ','), count++)
		sprintf(strchr(ordinals, 0), count ? ",%d" : "%d", count);
	if (*ordinals)
		spank_setenv(spank, "CUDA_VISIBLE_DEVICES", ordinals, 1);
	add_to_path(spank, "LD_PRELOAD", "lib/libsimulated-devices.so");
	add_to_path(spank, "LD_LIBRARY_PATH", "lib");
	if (*job_variable(spank, "PATH"))
		add_to_path(spank, "PATH", "bin");
	return 0;
}

int slurm_spank_exit(spank_t spank, int argc, char **argv)
{
	if (*node)
		ask(ONCE, NULL, "slurm.step_end" FS "%s" FS "%u" FS "%u", node, job, step);
	return 0;
}
