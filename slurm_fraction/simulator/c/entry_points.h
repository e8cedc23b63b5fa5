/* cuGetProcAddress, through which NVIDIA's bindings find every function of cuda.c. */

enum { FOUND, SYMBOL_NOT_FOUND, VERSION_NOT_SUFFICIENT };
enum { LEGACY_STREAM = 1, PER_THREAD_DEFAULT_STREAM = 2 };

int cuGetProcAddress(const char *symbol, void **out, int version, u64 flags);
int cuGetProcAddress_v2(const char *symbol, void **out, int version, u64 flags, int *status);

/* Each form of a function, oldest first, with the release of CUDA that brought it. A function that is listed
 * needs all its later forms, or a caller would get one with other parameters than it expects. */
#define ENTRY(name, suffix, since) {#name, since, name##suffix}
static const struct { const char *name; int since; void *function; } entry_points[] = {
	ENTRY(cuCtxCreate, _v2, 3020),
	ENTRY(cuCtxCreate, _v3, 11040),
	ENTRY(cuCtxCreate, _v4, 12050),
	ENTRY(cuCtxDestroy, _v2, 4000),
	ENTRY(cuCtxGetCurrent, , 4000),
	ENTRY(cuCtxGetDevice, , 2000),
	ENTRY(cuCtxGetDevice, _v2, 13000),
	ENTRY(cuCtxPopCurrent, _v2, 4000),
	ENTRY(cuCtxPushCurrent, _v2, 4000),
	ENTRY(cuCtxSetCurrent, , 4000),
	ENTRY(cuCtxSynchronize, , 2000),
	ENTRY(cuCtxSynchronize, _v2, 13000),
	ENTRY(cuDeviceGet, , 2000),
	ENTRY(cuDeviceGetAttribute, , 2000),
	ENTRY(cuDeviceGetCount, , 2000),
	ENTRY(cuDeviceGetName, , 2000),
	ENTRY(cuDeviceGetPCIBusId, , 4010),
	ENTRY(cuDeviceGetUuid, , 9020),
	ENTRY(cuDeviceGetUuid, _v2, 11040),
	ENTRY(cuDevicePrimaryCtxRelease, _v2, 11000),
	ENTRY(cuDevicePrimaryCtxRetain, , 7000),
	ENTRY(cuDeviceTotalMem, _v2, 3020),
	ENTRY(cuDriverGetVersion, , 2020),
	ENTRY(cuGetErrorName, , 6000),
	ENTRY(cuGetErrorString, , 6000),
	ENTRY(cuGetProcAddress, , 11030),
	ENTRY(cuGetProcAddress, _v2, 12000),
	ENTRY(cuInit, , 2000),
	ENTRY(cuLaunchKernel, , 4000),
	ENTRY(cuMemAlloc, _v2, 3020),
	ENTRY(cuMemAllocAsync, , 11020),
	ENTRY(cuMemAllocManaged, , 6000),
	ENTRY(cuMemCreate, , 10020),
	ENTRY(cuMemFree, _v2, 3020),
	ENTRY(cuMemFreeAsync, , 11020),
	ENTRY(cuMemGetInfo, _v2, 3020),
	ENTRY(cuMemcpyDtoH, _v2, 3020),
	ENTRY(cuMemcpyHtoD, _v2, 3020),
	ENTRY(cuMemsetD32, _v2, 3020),
	ENTRY(cuMemsetD8, _v2, 3020),
	ENTRY(cuModuleGetFunction, , 2000),
	ENTRY(cuModuleLoadData, , 2000),
	ENTRY(cuStreamCreate, , 2000),
	ENTRY(cuStreamDestroy, _v2, 4000),
	ENTRY(cuStreamSynchronize, , 2000),
};

/* A function that is not found is no error. All of a context's work is in one queue, so there are no forms for
 * a per-thread default stream, and a search for them ends at the legacy ones, as the vendor's does. */
int cuGetProcAddress_v2(const char *symbol, void **out, int version, u64 flags, int *status)
{
	int newest, outcome = SYMBOL_NOT_FOUND;
	if (!symbol || !out || flags & ~(u64)(LEGACY_STREAM | PER_THREAD_DEFAULT_STREAM))
		return INVALID_VALUE;
	*out = NULL;
	if (!cuDriverGetVersion(&newest) && version > newest)
		return INVALID_VALUE;
	for (size_t i = 0; i < sizeof entry_points / sizeof *entry_points; i++) {
		if (strcmp(symbol, entry_points[i].name))
			continue;
		if (entry_points[i].since <= version)
			*out = entry_points[i].function;
		outcome = *out ? FOUND : VERSION_NOT_SUFFICIENT;
	}
	if (status)
		*status = outcome;
	return 0;
}

int cuGetProcAddress(const char *symbol, void **out, int version, u64 flags)
{
	return cuGetProcAddress_v2(symbol, out, version, flags, NULL);
}
