/* Stand-in for libcuda.so.1: enough of the driver API to hold memory and keep a GPU busy.
 *
 * No code runs. Every kernel is taken to need the GPU for as many nanoseconds as its first parameter says.
 *
 * The process keeps one line to the daemon open. When the kernel closes it, the daemon frees the memory. */
#include "link.h"
#include <pthread.h>
#include <sys/file.h>
#include <sys/syscall.h>
#include <time.h>

enum { INVALID_VALUE = 1, NOT_INITIALIZED = 3, NO_DEVICE = 100, INVALID_CONTEXT = 201, UNKNOWN = 999 };
enum { SECOND = 1000000000 };

static pthread_mutex_t turn = PTHREAD_MUTEX_INITIALIZER;
static int line = -1;
static pid_t owner;
/* A context is its device's ordinal plus one. */
static __thread uintptr_t current;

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

int cuDriverGetVersion(int *out) { ANSWER(*out = NEXT, "cuda.version"); }
int cuDeviceGetCount(int *out) { ANSWER(*out = NEXT, "cuda.count"); }
int cuDeviceGet(int *out, int device) { ANSWER(*out = device, FACT("name")); }

int cuDeviceGetName(char *out, int size, int device)
{
	ANSWER(snprintf(out, size, "%s", text), FACT("name"));
}

int cuDeviceGetUuid_v2(char out[16], int device)
{
	ANSWER(for (int i = 0; i < 16; i++) out[i] = NEXT, FACT("uuid"));
}

int cuDeviceTotalMem_v2(size_t *out, int device) { ANSWER(*out = NEXT, FACT("total")); }
int cuDeviceGetAttribute(int *out, int which, int device) { ANSWER(*out = NEXT, FACT("attribute%d"), which); }

int cuDevicePrimaryCtxRetain(uintptr_t *out, int device)
{
	ANSWER(*out = device + 1, "cuda.retain" FS "%d", device);
}

int cuDevicePrimaryCtxRelease_v2(int device) { ANSWER(, "cuda.release" FS "%d", device); }
int cuCtxSetCurrent(uintptr_t context) { return current = context, 0; }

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
	ANSWER(*out = NEXT, "cuda.allocate_managed" FS "%d", CURRENT);
}

int cuMemAllocAsync(u64 *out, size_t size, void *stream) { return cuMemAlloc_v2(out, size); }

int cuMemCreate(u64 *out, size_t size, const void *properties, u64 flags)
{
	return size % (2 << 20) ? INVALID_VALUE : cuMemAlloc_v2(out, size);
}

int cuMemFree_v2(u64 address) { ANSWER(, "cuda.free" FS "%d" FS "%llu", CURRENT, address); }
int cuMemsetD8_v2(u64 address, unsigned char value, size_t size) { ANSWER(, "cuda.check" FS "%d", CURRENT); }

int cuModuleLoadData(uintptr_t *out, const void *image)
{
	ANSWER(*out = current, "cuda.check" FS "%d", CURRENT);
}

int cuModuleGetFunction(uintptr_t *out, uintptr_t module, const char *name) { return *out = module, 0; }

int cuLaunchKernel(uintptr_t function, unsigned gx, unsigned gy, unsigned gz, unsigned bx, unsigned by,
		   unsigned bz, unsigned shared, void *stream, void **parameters, void **extra)
{
	if (function != current)
		return INVALID_CONTEXT;
	if (!parameters)
		return INVALID_VALUE;
	struct timespec now;
	clock_gettime(CLOCK_MONOTONIC, &now);
	ANSWER(, "cuda.launch" FS "%d" FS "%llu" FS "%llu", CURRENT, (u64)now.tv_sec * SECOND + now.tv_nsec,
	       *(u64 *)parameters[0]);
}

static int ask_when_done(u64 *goal, u64 *when)
{
	ANSWER(*goal = NEXT; *when = NEXT, "cuda.synchronize" FS "%d" FS "%llu", CURRENT, *goal);
}

int cuCtxSynchronize(void)
{
	u64 goal = 0, when;
	int code;
	while (!(code = ask_when_done(&goal, &when)) && when) {
		struct timespec until = {when / SECOND, when % SECOND};
		clock_nanosleep(CLOCK_MONOTONIC, TIMER_ABSTIME, &until, NULL);
	}
	return code;
}

int cuGetErrorName(int code, const char **out)
{
#define NAME(number, name) case number: return *out = "CUDA_ERROR_" #name, 0
	switch (code) {
		NAME(1, INVALID_VALUE); NAME(2, OUT_OF_MEMORY); NAME(3, NOT_INITIALIZED); NAME(46, DEVICE_UNAVAILABLE);
		NAME(100, NO_DEVICE); NAME(101, INVALID_DEVICE); NAME(201, INVALID_CONTEXT); NAME(700, ILLEGAL_ADDRESS);
		NAME(710, ASSERT); NAME(719, LAUNCH_FAILED); NAME(800, NOT_PERMITTED); NAME(805, MPS_CONNECTION_FAILED);
		NAME(806, MPS_RPC_FAILURE); NAME(807, MPS_SERVER_NOT_READY); NAME(808, MPS_MAX_CLIENTS_REACHED);
		NAME(810, MPS_CLIENT_TERMINATED); NAME(999, UNKNOWN);
	}
	return *out = NULL, INVALID_VALUE;
}
