/* Stand-in for libnvidia-ml.so.1. A handle is a GPU's serial number in the simulator. */
#include "link.h"

enum { UNINITIALIZED = 1, INVALID_ARGUMENT = 2, NOT_SUPPORTED = 3, INSUFFICIENT_SIZE = 7, DRIVER_NOT_LOADED = 9,
       VERSION_MISMATCH = 25 };

typedef uintptr_t device;

static int users;

/* A call has a line to itself, so that a hung GPU blocks only the thread that asked about it. One line is
 * kept between calls. The simulator knows a caller by its line, so a fork or a change of user needs a new one. */
static struct { int line; pid_t pid; uid_t uid; } spare = {-1};

static int take_spare_line(void)
{
	int line = __atomic_exchange_n(&spare.line, -1, __ATOMIC_SEQ_CST);
	if (line < 0 || spare.pid != getpid())
		return -1;
	if (spare.uid == geteuid())
		return line;
	close(line);
	return -1;
}

static void keep_line(int line)
{
	spare.pid = getpid(), spare.uid = geteuid();
	if (!__sync_bool_compare_and_swap(&spare.line, -1, line))
		close(line);
}

static int call(char **text, const char *format, ...)
{
	if (!users) {
		*text = strdup("");
		return UNINITIALIZED;
	}
	/* The spare line is dead if the simulator has restarted. */
	for (int line = take_spare_line();; line = -1) {
		va_list arguments;
		int is_new = line < 0;
		line = is_new ? dial() : line;
		va_start(arguments, format);
		int code = vask(line, text, format, arguments);
		va_end(arguments);
		if (code != NO_DAEMON) {
			keep_line(line);
			return code;
		}
		close(line);
		if (is_new)
			return DRIVER_NOT_LOADED;
		free(*text);
	}
}

#define FACT(name) "nvml.fact" FS "%lu" FS name, gpu

static int copy_text(char *buffer, unsigned size, const char *text)
{
	return (unsigned)snprintf(buffer, size, "%s", text) < size ? 0 : INSUFFICIENT_SIZE;
}

/* Lists are asked for twice: the first call learns their length. */
static int fits(unsigned *room, unsigned count, const void *items)
{
	int enough = !count || (items && *room >= count);
	*room = count;
	return enough ? 0 : INSUFFICIENT_SIZE;
}

int nvmlInitWithFlags(unsigned flags)
{
	int code = ask(ONCE, NULL, "nvml.init");
	if (!code)
		__sync_fetch_and_add(&users, 1);
	return code == NO_DAEMON ? DRIVER_NOT_LOADED : code;
}

int nvmlInit_v2(void) { return nvmlInitWithFlags(0); }
int nvmlShutdown(void) { return users ? (__sync_fetch_and_sub(&users, 1), 0) : UNINITIALIZED; }
const char *nvmlErrorString(int code) { return code ? "Unknown Error" : "Success"; }

int nvmlSystemGetDriverVersion(char *out, unsigned size)
{
	ANSWER(code = copy_text(out, size, text), "nvml.version");
}

int nvmlSystemGetCudaDriverVersion_v2(int *out) { ANSWER(*out = NEXT, "cuda.version"); }
int nvmlSystemGetCudaDriverVersion(int *out) { return nvmlSystemGetCudaDriverVersion_v2(out); }
int nvmlDeviceGetCount_v2(unsigned *out) { ANSWER(*out = NEXT, "nvml.count"); }

int nvmlDeviceGetHandleByIndex_v2(unsigned index, device *out)
{
	ANSWER(*out = NEXT, "nvml.by_index" FS "%u", index);
}

int nvmlDeviceGetHandleByUUID(const char *uuid, device *out)
{
	ANSWER(*out = NEXT, "nvml.by_uuid" FS "%s", uuid);
}

int nvmlDeviceGetHandleByPciBusId_v2(const char *bus_id, device *out)
{
	ANSWER(*out = NEXT, "nvml.by_bus_id" FS "%s", bus_id);
}

int nvmlDeviceGetUUID(device gpu, char *out, unsigned size)
{
	ANSWER(code = copy_text(out, size, text), FACT("uuid"));
}

int nvmlDeviceGetName(device gpu, char *out, unsigned size)
{
	ANSWER(code = copy_text(out, size, text), FACT("name"));
}

int nvmlDeviceGetIndex(device gpu, unsigned *out) { ANSWER(*out = NEXT, FACT("index")); }
int nvmlDeviceGetMinorNumber(device gpu, unsigned *out) { ANSWER(*out = NEXT, FACT("minor")); }
int nvmlDeviceGetComputeMode(device gpu, int *out) { ANSWER(*out = NEXT, FACT("compute_mode")); }
int nvmlDeviceGetPersistenceMode(device gpu, int *out) { ANSWER(*out = NEXT, FACT("persistence")); }
int nvmlDeviceGetAccountingMode(device gpu, int *out) { ANSWER(*out = NEXT, FACT("accounting")); }

int nvmlDeviceIsMigDeviceHandle(device gpu, unsigned *out) { ANSWER(*out = 0, FACT("mig")); }

int nvmlDeviceGetAccountingBufferSize(device gpu, unsigned *out)
{
	ANSWER(*out = NEXT, FACT("accounting_size"));
}

int nvmlDeviceGetMigMode(device gpu, unsigned *now, unsigned *pending)
{
	ANSWER(*now = *pending = NEXT, FACT("mig"));
}

int nvmlDeviceGetUtilizationRates(device gpu, unsigned out[2])
{
	ANSWER(out[0] = NEXT; out[1] = NEXT, FACT("utilization"));
}

int nvmlDeviceGetCudaComputeCapability(device gpu, int *major, int *minor)
{
	ANSWER(*major = NEXT; *minor = NEXT, FACT("capability"));
}

int nvmlDeviceSetComputeMode(device gpu, int mode)
{
	ANSWER(, "nvml.set_compute_mode" FS "%lu" FS "%d", gpu, mode);
}

int nvmlDeviceSetAccountingMode(device gpu, int on)
{
	ANSWER(, "nvml.set_accounting" FS "%lu" FS "%d", gpu, on);
}

struct pci { char legacy[16]; unsigned domain, bus, slot, device_id, subsystem_id; char bus_id[32]; };

static void fill_pci(struct pci *out, unsigned bus)
{
	*out = (struct pci){.bus = bus, .device_id = 0x233010de};
	sprintf(out->legacy, "0000:%02X:00.0", bus & 0xff);
	sprintf(out->bus_id, "00000000:%02X:00.0", bus & 0xff);
}

int nvmlDeviceGetPciInfo_v3(device gpu, struct pci *out) { ANSWER(fill_pci(out, NEXT), FACT("bus")); }

struct memory { u64 total, free, used; };
struct memory_v2 { unsigned version; u64 total, reserved, free, used; };

int nvmlDeviceGetMemoryInfo(device gpu, struct memory *out)
{
	ANSWER(out->total = NEXT; out->free = NEXT; out->used = NEXT, "nvml.memory" FS "%lu", gpu);
}

int nvmlDeviceGetMemoryInfo_v2(device gpu, struct memory_v2 *out)
{
	if (out->version != (sizeof *out | 2 << 24))
		return VERSION_MISMATCH;
	ANSWER(out->total = NEXT; out->reserved = NEXT; out->free = NEXT; out->used = NEXT,
	       "nvml.memory_v2" FS "%lu", gpu);
}

struct process { unsigned pid; u64 used; unsigned gpu_instance, compute_instance; };

static int fill_processes(char *rest, unsigned *count, struct process *out)
{
	int code = fits(count, NEXT, out);
	for (unsigned i = 0; !code && i < *count; i++) {
		out[i].pid = NEXT;
		out[i].used = NEXT;
		out[i].gpu_instance = out[i].compute_instance = UINT_MAX;
	}
	return code;
}

#define PROCESS_LIST(Kind)                                                                               \
	int nvmlDeviceGet##Kind##RunningProcesses_v3(device gpu, unsigned *count, struct process *out)   \
	{                                                                                                \
		ANSWER(code = fill_processes(rest, count, out), "nvml.processes" FS "%lu" FS #Kind, gpu); \
	}
PROCESS_LIST(Compute)
PROCESS_LIST(MPSCompute)
PROCESS_LIST(Graphics)

struct sample { unsigned pid; u64 time; unsigned sm, memory, encoder, decoder; };

static int fill_samples(char *rest, unsigned *count, struct sample *out)
{
	int code = fits(count, NEXT, out);
	for (unsigned i = 0; !code && i < *count; i++) {
		out[i] = (struct sample){.pid = NEXT};
		out[i].time = NEXT;
		out[i].sm = NEXT;
	}
	return code;
}

int nvmlDeviceGetProcessUtilization(device gpu, struct sample *out, unsigned *count, u64 since)
{
	ANSWER(code = fill_samples(rest, count, out), "nvml.samples" FS "%lu" FS "%llu", gpu, since);
}

struct account { unsigned gpu, memory; u64 peak, time, start; unsigned running, reserved[5]; };

int nvmlDeviceGetAccountingStats(device gpu, unsigned pid, struct account *out)
{
	ANSWER(*out = (struct account){.gpu = NEXT}; out->peak = NEXT; out->time = NEXT; out->start = NEXT;
	       out->running = NEXT, "nvml.account" FS "%lu" FS "%u", gpu, pid);
}

int nvmlDeviceGetAccountingPids(device gpu, unsigned *count, unsigned *out)
{
	ANSWER(code = fits(count, NEXT, out); for (unsigned i = 0; !code && i < *count; i++) out[i] = NEXT,
	       "nvml.accounted" FS "%lu", gpu);
}

/* Monitors ask for these, and the simulator has no model of them. A real GPU may not support them either. */
#define UNSUPPORTED(name) int nvmlDeviceGet##name(device gpu) { ANSWER(code = NOT_SUPPORTED, FACT("index")); }
UNSUPPORTED(BAR1MemoryInfo)
UNSUPPORTED(ClockInfo)
UNSUPPORTED(DecoderUtilization)
UNSUPPORTED(DisplayActive)
UNSUPPORTED(DisplayMode)
UNSUPPORTED(DriverModel)
UNSUPPORTED(DriverModel_v2)
UNSUPPORTED(EncoderUtilization)
UNSUPPORTED(EnforcedPowerLimit)
UNSUPPORTED(FanSpeed)
UNSUPPORTED(FieldValues)
UNSUPPORTED(MaxClockInfo)
UNSUPPORTED(MaxMigDeviceCount)
UNSUPPORTED(MigDeviceHandleByIndex)
UNSUPPORTED(PcieThroughput)
UNSUPPORTED(PerformanceState)
UNSUPPORTED(PowerManagementLimit)
UNSUPPORTED(PowerUsage)
UNSUPPORTED(Serial)
UNSUPPORTED(Temperature)
UNSUPPORTED(TemperatureV)
UNSUPPORTED(TotalEccErrors)

/* Older libraries lack the symbols, which is how callers tell them apart. */
#ifdef MEMORY_LIMITS
struct limits { const char *cgroup; u64 soft, hard, used; };

int nvmlDeviceSetMemoryLimits_v1(device gpu, struct limits *in)
{
	if (!in || !in->cgroup)
		return INVALID_ARGUMENT;
	ANSWER(, "nvml.set_limits" FS "%lu" FS "%s" FS "%llu" FS "%llu", gpu, in->cgroup, in->soft, in->hard);
}

int nvmlDeviceGetMemoryLimits_v1(device gpu, struct limits *out)
{
	if (!out || !out->cgroup)
		return INVALID_ARGUMENT;
	ANSWER(out->soft = NEXT; out->hard = NEXT; out->used = NEXT, "nvml.get_limits" FS "%lu" FS "%s", gpu,
	       out->cgroup);
}
#endif
