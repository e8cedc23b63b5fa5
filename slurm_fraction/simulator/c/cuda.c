/* Stand-in for libcuda.so.1: enough of the driver API to hold memory and keep a GPU busy.
 *
 * No code runs. Every kernel is taken to need the GPU for as many nanoseconds as its first parameter says,
 * unless that is 0 and its module stores to global memory. That passes for an illegal address.
 *
 * The process keeps one line to the daemon open. When the kernel closes it, the daemon frees the memory. */
#include "link.h"
#include "contents.h"
#include <pthread.h>
#include <sys/file.h>
#include <sys/syscall.h>
#include <time.h>

enum { INVALID_VALUE = 1, OUT_OF_MEMORY = 2, NOT_INITIALIZED = 3, NO_DEVICE = 100, INVALID_CONTEXT = 201,
       NOT_SUPPORTED = 801, UNKNOWN = 999 };
enum { SECOND = 1000000000, DEEPEST_STACK = 64 };
/* A module, and each of its kernels, is its context with perhaps this bit. */
enum { STORES = 1 << 16 };

static pthread_mutex_t turn = PTHREAD_MUTEX_INITIALIZER;
static int line = -1;
static pid_t owner;
/* A context is its device's ordinal plus one. */
static __thread uintptr_t current;
/* The contexts that lie under the current one on the thread's stack. */
static __thread uintptr_t covered[DEEPEST_STACK];
static __thread int depth;

int cuCtxSynchronize(void);
int cuGetErrorName(int code, const char **out);

/* Like the vendor's library, this opens the file only at the first error, keeps it open, and locks it for each line. */
static void log_failure(const char *function, int code)
{
	static int file = -1;
	const char *path = getenv("CUDA_LOG_FILE"), *name;
	if (!path || ask(ONCE, NULL, "cuda.logs"))
		return;
	if (file < 0)
		file = !strcmp(path, "stdout") ? 1 : !strcmp(path, "stderr") ? 2
			: open(path, O_WRONLY | O_CREAT | O_APPEND, 0666);
	struct timespec now;
	struct tm local;
	clock_gettime(CLOCK_REALTIME, &now);
	localtime_r(&now.tv_sec, &local);
	cuGetErrorName(code, &name);
	flock(file, LOCK_EX);
	dprintf(file, "[%02d:%02d:%02d.%03ld][%ld][CUDA][E] Returning %d (%s) from %s\n", local.tm_hour, local.tm_min,
		local.tm_sec, now.tv_nsec / 1000000, syscall(SYS_gettid), code, name ? name : "?", function);
	flock(file, LOCK_UN);
}

/* A call that fails before cuInit has succeeded is not logged. */
#define call(...) call_from(__func__, __VA_ARGS__)
static int call_from(const char *function, char **text, const char *format, ...)
{
	va_list arguments;
	if (owner != getpid()) {
		*text = strdup("");
		return NOT_INITIALIZED;
	}
	va_start(arguments, format);
	pthread_mutex_lock(&turn);
	int code = vask(line, text, format, arguments);
	code = code == NO_DAEMON ? UNKNOWN : code;
	if (code)
		log_failure(function, code);
	pthread_mutex_unlock(&turn);
	va_end(arguments);
	return code;
}

#define FACT(name) "cuda.fact" FS "%d" FS name, device
#define CURRENT ((int)current - 1)

int cuInit(unsigned flags)
{
	static int outcome;
	char token[TOKEN_SIZE];
	pthread_mutex_lock(&turn);
	if (line < 0 && !outcome) {
		knock(token);
		line = dial();
		outcome = ask(line, NULL, "cuda.init" FS "%s", token);
		if (!outcome)
			owner = getpid();
	}
	outcome = outcome == NO_DAEMON ? NO_DEVICE : outcome;
	if (outcome)
		log_failure(__func__, outcome);
	pthread_mutex_unlock(&turn);
	return outcome;
}

/* This needs no cuInit. */
int cuDriverGetVersion(int *out)
{
	static int version;
	char *text;
	if (!version) {
		if (!ask(ONCE, &text, "cuda.version"))
			version = atoi(text);
		free(text);
	}
	*out = version;
	return version ? 0 : NO_DEVICE;
}

int cuDeviceGetCount(int *out) { ANSWER(*out = NEXT, "cuda.count"); }
int cuDeviceGet(int *out, int device) { ANSWER(*out = device, FACT("name")); }

int cuDeviceGetName(char *out, int size, int device)
{
	ANSWER(snprintf(out, size, "%s", text), FACT("name"));
}

int cuDeviceGetPCIBusId(char *out, int size, int device)
{
	ANSWER(snprintf(out, size, "%s", text), FACT("bus_id"));
}

int cuDeviceGetUuid_v2(char out[16], int device)
{
	ANSWER(for (int i = 0; i < 16; i++) out[i] = NEXT, FACT("uuid"));
}

int cuDeviceGetUuid(char out[16], int device) { return cuDeviceGetUuid_v2(out, device); }
int cuDeviceTotalMem_v2(size_t *out, int device) { ANSWER(*out = NEXT, FACT("total")); }
int cuDeviceGetAttribute(int *out, int which, int device) { ANSWER(*out = NEXT, FACT("attribute%d"), which); }

int cuDevicePrimaryCtxRetain(uintptr_t *out, int device)
{
	ANSWER(*out = device + 1, "cuda.retain" FS "%d" FS "primary", device);
}

int cuDevicePrimaryCtxRelease_v2(int device)
{
	ANSWER(if (!NEXT) replace_writes(device + 1, 0, ULLONG_MAX, NULL), "cuda.release" FS "%d" FS "primary", device);
}

int cuCtxSetCurrent(uintptr_t context) { return current = context, 0; }
int cuCtxGetCurrent(uintptr_t *out) { return *out = current, 0; }

int cuCtxPushCurrent_v2(uintptr_t context)
{
	if (!context || depth == DEEPEST_STACK)
		return INVALID_VALUE;
	covered[depth++] = current;
	return cuCtxSetCurrent(context);
}

int cuCtxPopCurrent_v2(uintptr_t *out)
{
	if (!current)
		return INVALID_CONTEXT;
	if (out)
		*out = current;
	return cuCtxSetCurrent(depth ? covered[--depth] : 0);
}

int cuCtxCreate_v2(uintptr_t *out, unsigned flags, int device)
{
	ANSWER(code = cuCtxPushCurrent_v2(*out = device + 1), "cuda.retain" FS "%d" FS "created", device);
}

int cuCtxCreate_v3(uintptr_t *out, const void *affinities, int count, unsigned flags, int device)
{
	return count ? NOT_SUPPORTED : cuCtxCreate_v2(out, flags, device);
}

struct creation { const void *affinities; int count; const void *graphics; };

int cuCtxCreate_v4(uintptr_t *out, const struct creation *how, unsigned flags, int device)
{
	return how && (how->count || how->graphics) ? NOT_SUPPORTED : cuCtxCreate_v2(out, flags, device);
}

int cuCtxDestroy_v2(uintptr_t context)
{
	ANSWER(replace_writes(context, 0, ULLONG_MAX, NULL); if (context == current) cuCtxPopCurrent_v2(NULL),
	       "cuda.release" FS "%d" FS "created", (int)context - 1);
}

int cuCtxGetDevice_v2(int *out, uintptr_t context)
{
	int device = context ? (int)context - 1 : CURRENT;
	ANSWER(*out = device, "cuda.check" FS "%d", device);
}

int cuCtxGetDevice(int *out) { return cuCtxGetDevice_v2(out, 0); }

int cuMemGetInfo_v2(size_t *room, size_t *total)
{
	ANSWER(*room = NEXT; *total = NEXT, "cuda.memory" FS "%d", CURRENT);
}

int cuMemAlloc_v2(u64 *out, size_t size)
{
	ANSWER(*out = NEXT, "cuda.allocate" FS "%d" FS "%zu", CURRENT, size);
}

int cuMemAllocManaged(u64 *out, size_t size, unsigned flags)
{
	ANSWER(*out = NEXT, "cuda.allocate_managed" FS "%d" FS "%zu", CURRENT, size);
}

int cuMemAllocAsync(u64 *out, size_t size, void *stream) { return cuMemAlloc_v2(out, size); }

int cuMemCreate(u64 *out, size_t size, const void *properties, u64 flags)
{
	return size % (2 << 20) ? INVALID_VALUE : cuMemAlloc_v2(out, size);
}

int cuMemFree_v2(u64 address)
{
	ANSWER(replace_writes(current, address, address + NEXT, NULL), "cuda.free" FS "%d" FS "%llu", CURRENT, address);
}

int cuMemFreeAsync(u64 address, void *stream) { return cuMemFree_v2(address); }

#define REACH(size) "cuda.reach" FS "%d" FS "%llu" FS "%zu", CURRENT, address, size
#define WRITE(size, bytes, period) \
	ANSWER(code = write_contents(current, address, size, bytes, period) ? OUT_OF_MEMORY : 0, REACH(size))

int cuMemsetD8_v2(u64 address, unsigned char value, size_t size) { WRITE(size, &value, sizeof value); }

int cuMemsetD32_v2(u64 address, uint32_t value, size_t count)
{
	if (address % sizeof value || count > SIZE_MAX / sizeof value)
		return INVALID_VALUE;
	WRITE(count * sizeof value, &value, sizeof value);
}

int cuMemcpyHtoD_v2(u64 address, const void *bytes, size_t size) { WRITE(size, bytes, size); }

int cuMemcpyDtoH_v2(void *out, u64 address, size_t size)
{
	int failure = cuCtxSynchronize();
	if (failure)
		return failure;
	ANSWER(read_contents(out, address, size), REACH(size));
}

int cuModuleLoadData(uintptr_t *out, const void *image)
{
	ANSWER(*out = current | (strstr(image, "st.global") ? STORES : 0), "cuda.check" FS "%d", CURRENT);
}

int cuModuleGetFunction(uintptr_t *out, uintptr_t module, const char *name) { return *out = module, 0; }

int cuLaunchKernel(uintptr_t function, unsigned gx, unsigned gy, unsigned gz, unsigned bx, unsigned by,
		   unsigned bz, unsigned shared, void *stream, void **parameters, void **extra)
{
	if ((function & ~STORES) != current)
		return INVALID_CONTEXT;
	if (!parameters)
		return INVALID_VALUE;
	if (function & STORES && !*(u64 *)parameters[0]) {
		ANSWER(, "cuda.fault" FS "%d", CURRENT);
	}
	struct timespec now;
	clock_gettime(CLOCK_MONOTONIC, &now);
	ANSWER(, "cuda.launch" FS "%d" FS "%llu" FS "%llu", CURRENT, (u64)now.tv_sec * SECOND + now.tv_nsec,
	       *(u64 *)parameters[0]);
}

static int ask_when_done(int device, u64 *goal, u64 *when)
{
	ANSWER(*goal = NEXT; *when = NEXT, "cuda.synchronize" FS "%d" FS "%llu", device, *goal);
}

int cuCtxSynchronize_v2(uintptr_t context)
{
	u64 goal = 0, when;
	int code, device = context ? (int)context - 1 : CURRENT;
	while (!(code = ask_when_done(device, &goal, &when)) && when) {
		struct timespec until = {when / SECOND, when % SECOND};
		clock_nanosleep(CLOCK_MONOTONIC, TIMER_ABSTIME, &until, NULL);
	}
	return code;
}

int cuCtxSynchronize(void) { return cuCtxSynchronize_v2(0); }
/* All of a context's work is in one queue, so a stream is only a name for that. */
int cuStreamCreate(uintptr_t *out, unsigned flags) { ANSWER(*out = current << 8, "cuda.check" FS "%d", CURRENT); }
int cuStreamDestroy_v2(void *stream) { return 0; }
int cuStreamSynchronize(void *stream) { return cuCtxSynchronize(); }

#define ERROR(code, name, text) {code, "CUDA_ERROR_" #name, text}
static const struct result { int code; const char *name, *text; } results[] = {
	{0, "CUDA_SUCCESS", "no error"},
	ERROR(1, INVALID_VALUE, "invalid argument"),
	ERROR(2, OUT_OF_MEMORY, "out of memory"),
	ERROR(3, NOT_INITIALIZED, "not initialized"),
	ERROR(46, DEVICE_UNAVAILABLE, "the device is busy or unavailable"),
	ERROR(100, NO_DEVICE, "no device"),
	ERROR(101, INVALID_DEVICE, "invalid device ordinal"),
	ERROR(201, INVALID_CONTEXT, "invalid context"),
	ERROR(700, ILLEGAL_ADDRESS, "illegal memory access"),
	ERROR(710, ASSERT, "a device-side assert failed"),
	ERROR(719, LAUNCH_FAILED, "a launch failed"),
	ERROR(800, NOT_PERMITTED, "not permitted"),
	ERROR(801, NOT_SUPPORTED, "not supported"),
	ERROR(805, MPS_CONNECTION_FAILED, "cannot connect to MPS"),
	ERROR(806, MPS_RPC_FAILURE, "a call to the MPS server failed"),
	ERROR(807, MPS_SERVER_NOT_READY, "the MPS server is not ready"),
	ERROR(808, MPS_MAX_CLIENTS_REACHED, "the MPS server has too many clients"),
	ERROR(810, MPS_CLIENT_TERMINATED, "MPS has ended this client"),
	ERROR(999, UNKNOWN, "unknown error"),
};

static struct result result_of(int code)
{
	for (size_t i = 0; i < sizeof results / sizeof *results; i++)
		if (results[i].code == code)
			return results[i];
	return (struct result){code, NULL, NULL};
}

int cuGetErrorName(int code, const char **out) { return (*out = result_of(code).name) ? 0 : INVALID_VALUE; }
int cuGetErrorString(int code, const char **out) { return (*out = result_of(code).text) ? 0 : INVALID_VALUE; }

#include "entry_points.h"
