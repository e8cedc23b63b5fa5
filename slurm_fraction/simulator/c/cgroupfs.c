/* Preloaded stand-in for the kernel's side of cgroup v2: /proc/PID/cgroup, and the files, mkdir and rmdir
 * of the simulated trees. Every other path goes straight to libc. */
#undef _FORTIFY_SOURCE
#undef _FILE_OFFSET_BITS
#include "link.h"
#include <sys/mman.h>
#include <sys/stat.h>

enum { NOT_OURS = -2 };

#define LIBC(name)                                   \
	static __typeof__(name) *libc;               \
	if (!libc)                                   \
	libc = dlsym(RTLD_NEXT, #name)

static int in_tree(const char *path)
{
	return *root && starts_with(path, root) && starts_with(path + strlen(root), "/cgroup/");
}

/* Writes the absolute form of `path` to `full`, and says whether the simulator serves it. */
static int served(int directory, const char *path, char full[2 * PATH_MAX])
{
	const char *slash = path ? strrchr(path, '/') : NULL, *name = slash ? slash + 1 : path;
	if (!name || !(starts_with(name, "cgroup") || starts_with(name, "dmem.") || starts_with(name, "misc.")))
		return 0;
	char parent[2 * PATH_MAX] = "";
	int saved = errno, pid, end = 0;
	if (*path != '/')
		sprintf(parent, directory == AT_FDCWD ? "./" : "/proc/self/fd/%d/", directory);
	snprintf(strchr(parent, 0), PATH_MAX, "%.*s", (int)(name - path), path);
	int found = realpath(parent, full) != NULL;
	errno = saved;
	if (!found)
		return 0;
	snprintf(strchr(full, 0), PATH_MAX, "/%s", name);
	return in_tree(full) || (sscanf(full, "/proc/%d/cgroup%n", &pid, &end) == 1 && end && !full[end]);
}

static int outcome(int code)
{
	if (code)
		errno = code == NO_DAEMON ? EIO : code;
	return code ? -1 : 0;
}

/* Returns a sealed file in memory: with the contents for a reader, and with the path for a writer. */
static int open_served(int directory, const char *path, int flags)
{
	char full[2 * PATH_MAX], *text;
	if (flags & (O_PATH | O_DIRECTORY) || !served(directory, path, full))
		return NOT_OURS;
	int code = ask(ONCE, &text, "cgroup.read" FS "%s", full), fd = NOT_OURS;
	const char *contents = (flags & O_ACCMODE) == O_RDONLY ? text : full;
	if (code != NO_DAEMON)
		fd = outcome(code) ?: memfd_create("cgroup", MFD_ALLOW_SEALING | (flags & O_CLOEXEC ? MFD_CLOEXEC : 0));
	if (fd >= 0 && (pwrite(fd, contents, strlen(contents), 0) < 0 || fcntl(fd, F_ADD_SEALS, F_SEAL_WRITE)))
		close(fd), fd = -1;
	free(text);
	return fd;
}

#define OPENER(name, directory, ...)                                    \
	{                                                               \
		va_list rest;                                           \
		va_start(rest, flags);                                  \
		mode_t mode = va_arg(rest, mode_t);                     \
		va_end(rest);                                           \
		LIBC(name);                                             \
		int fd = open_served(directory, path, flags);           \
		return fd == NOT_OURS ? libc(__VA_ARGS__, mode) : fd;   \
	}
int open(const char *path, int flags, ...) OPENER(open, AT_FDCWD, path, flags)
int open64(const char *path, int flags, ...) OPENER(open64, AT_FDCWD, path, flags)
int openat(int at, const char *path, int flags, ...) OPENER(openat, at, at, path, flags)
int openat64(int at, const char *path, int flags, ...) OPENER(openat64, at, at, path, flags)

/* The seal makes a write fail, which is the cue to pass it on. One that bypasses this function, as stdio's
 * does, just fails: none is lost in silence. */
ssize_t write(int fd, const void *data, size_t size)
{
	LIBC(write);
	ssize_t written = libc(fd, data, size);
	if (written >= 0 || errno != EPERM)
		return written;
	char path[PATH_MAX] = "";
	if (fcntl(fd, F_GET_SEALS) < 0 || pread(fd, path, sizeof path - 1, 0) < 0 || !in_tree(path))
		return outcome(EPERM);
	return outcome(ask(ONCE, NULL, "cgroup.write" FS "%s" FS "%.*s", path, (int)size, data)) ?: (ssize_t)size;
}

int mkdir(const char *path, mode_t mode)
{
	LIBC(mkdir);
	return in_tree(path) ? outcome(ask(ONCE, NULL, "cgroup.mkdir" FS "%s", path)) : libc(path, mode);
}

int rmdir(const char *path)
{
	LIBC(rmdir);
	return in_tree(path) ? outcome(ask(ONCE, NULL, "cgroup.rmdir" FS "%s", path)) : libc(path);
}
