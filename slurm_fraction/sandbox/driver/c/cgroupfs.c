/* Preloaded stand-in for the kernel's side of cgroup v2: /proc/PID/cgroup, and the files, mkdir and rmdir
 * of the simulated trees. Every other path goes straight to libc. */
#undef _FORTIFY_SOURCE
#undef _FILE_OFFSET_BITS
#include "link.h"
#include <sys/mman.h>
#include <sys/stat.h>

enum { MAX_WRITERS = 1024, NOT_OURS = -2 };

#define LIBC(name)                                   \
	static __typeof__(name) *libc;               \
	if (!libc)                                   \
	libc = dlsym(RTLD_NEXT, #name)

/* Descriptors open for writing on a control file. The inode tells when a number has been reused. */
static struct { char *path; ino_t inode; dev_t device; } writers[MAX_WRITERS];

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

static int open_served(int directory, const char *path, int flags)
{
	char full[2 * PATH_MAX], *text;
	struct stat status;
	if (flags & (O_PATH | O_DIRECTORY) || !served(directory, path, full))
		return NOT_OURS;
	int code = ask(ONCE, &text, "cgroup.read" FS "%s", full), writing = (flags & O_ACCMODE) != O_RDONLY;
	if (code == NO_DAEMON)
		return free(text), NOT_OURS;
	int fd = outcome(code) ? -1 : memfd_create("cgroup", flags & O_CLOEXEC ? MFD_CLOEXEC : 0);
	if (fd >= 0 && pwrite(fd, text, strlen(text), 0) < 0)
		close(fd), fd = -1;
	if (writing && fd >= 0 && fd < MAX_WRITERS && !fstat(fd, &status)) {
		free(writers[fd].path);
		writers[fd].path = strdup(full);
		writers[fd].inode = status.st_ino;
		writers[fd].device = status.st_dev;
	}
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

ssize_t write(int fd, const void *data, size_t size)
{
	struct stat status;
	LIBC(write);
	if (fd < 0 || fd >= MAX_WRITERS || !writers[fd].path || fstat(fd, &status) ||
	    status.st_ino != writers[fd].inode || status.st_dev != writers[fd].device)
		return libc(fd, data, size);
	int code = ask(ONCE, NULL, "cgroup.write" FS "%s" FS "%.*s", writers[fd].path, (int)size, data);
	return outcome(code) ? -1 : (ssize_t)size;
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
